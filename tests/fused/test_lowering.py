"""Every variant of the kernel lowers for CUDA. Lowering also checks the size of shared memory."""

import jax
import pytest

from tests.fused.cases import VARIANTS, Case, differentiated
from tests.fused.simulation import kernels_in, needs_mosaic

pytestmark = needs_mosaic


@pytest.mark.parametrize("case", VARIANTS, ids=str)
def test_training(case):
    arguments, options = case.arguments()
    assert kernels_in(differentiated("fused", options), arguments) == 2


def test_training_under_the_check_for_leaked_tracers():
    arguments, options = Case("gru", 300).arguments()
    with jax.checking_leaks():
        assert kernels_in(differentiated("fused", options), arguments) == 2


@pytest.mark.parametrize(("cell", "hidden"), [("simple", 64), ("gru", 256), ("lstm", 512)])
def test_inference_also_with_64_bit_integers(cell, hidden):
    (layer, inputs, _), _ = Case(cell, hidden).arguments()
    with jax.enable_x64(hidden > 64):
        assert kernels_in(lambda layer: layer(inputs, engine="fused"), layer) == 1
