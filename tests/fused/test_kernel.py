"""The kernel itself, in Pallas's interpreter: values, scaling, races and the exchange of tiles."""

import jax
import pytest

from tests.fused.cases import Case, check, check_extreme
from tests.fused.simulation import interpreted

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs a later interpreter")


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 130, 17, 5, ragged=True, resets=True, dropout="each step", direction="both"),
        Case("gru", 300, steps=3, direction="reverse"),
    ],
    ids=str,
)
def test_against_the_reference(case):
    with interpreted():
        check(case, "fused")


@pytest.mark.parametrize("name", ["vanishing", "exploding"])
def test_magnitudes_beyond_float16(name):
    with interpreted():
        check_extreme(name, "fused", hidden=20)
