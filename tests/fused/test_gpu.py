"""The kernel on a Hopper GPU: `pytest -m gpu`."""

import jax
import numpy as np
import pytest

from jaxrnn.engines.fused._support import HOPPER, gpu_generation
from tests.fused.cases import (
    EXTREMES,
    VARIANTS,
    Case,
    check,
    check_extreme,
    differentiated,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(gpu_generation() != HOPPER, reason="no Hopper GPU"),
]


@pytest.fixture(autouse=True, scope="module")
def _optimized_as_for_users():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.parametrize("case", VARIANTS, ids=str)
def test_against_the_reference(case):
    case = case._replace(steps=case.steps + 20 * (case.steps > 1))
    check(case, "fused", scales=[1.0] if case.dtype == "float16" else [1e-10, 1e-5, 1.0, 1e6])


@pytest.mark.parametrize("hidden", [20, 200, 512])
@pytest.mark.parametrize("name", EXTREMES)
def test_magnitudes_beyond_float16(name, hidden):
    check_extreme(name, "fused", hidden=hidden)


@pytest.mark.parametrize("hidden", [64, 192, 256, 512])
def test_repeats_are_bit_identical(hidden):
    arguments, options = Case("lstm", hidden, 150, 200, ragged=True, direction="both").arguments()
    run = differentiated("fused", options)
    first = jax.device_get(run(arguments))
    for _ in range(30):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(arguments)), first)
