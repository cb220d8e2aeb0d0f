"""The kernel itself, on a model of the GPU: values, scaling, bounds, races and mail."""

import numpy as np
import pytest

import jaxrnn
from tests.fused.cases import Case, assert_accurate, check, check_extreme
from tests.fused.simulation import modelled, needs_mosaic
from tests.sequences.batch import INPUTS
from tests.support import make

pytestmark = needs_mosaic


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 130, 17, 5, ragged=True, resets=True, dropout="each step", direction="both"),
        Case("gru", 600, 50, 3, direction="reverse"),
        Case("simple", 100, 300, 2, dtype="bfloat16"),
    ],
    ids=str,
)
def test_against_the_reference(case):
    with modelled():
        check(case, "fused")


@pytest.mark.parametrize("name", ["vanishing", "exploding"])
def test_magnitudes_beyond_float16(name):
    with modelled():
        check_extreme(name, "fused", hidden=20)


def test_padding_makes_no_nan_of_an_infinite_input():
    inputs, layer = INPUTS[:, :4].copy(), jaxrnn.RNN(make("lstm"))
    inputs[1, 2, 0] = np.inf
    with modelled():
        assert_accurate(layer(inputs, engine="fused"), layer(inputs, engine="reference"))
