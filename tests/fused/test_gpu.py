"""The kernel on a Hopper GPU: `pytest -m gpu`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn.engines.fused._support import HOPPER, gpu_generation
from tests.fused.cases import (
    EXTREMES,
    VARIANTS,
    Case,
    assert_accurate,
    check,
    check_extreme,
    differentiated,
)
from tests.support import normal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(gpu_generation() != HOPPER, reason="no Hopper GPU"),
]


@pytest.fixture(autouse=True, scope="module")
def _optimized_as_for_users():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def drawn(seed):
    rng = np.random.default_rng(seed)
    sizes = (int(np.exp(rng.uniform(np.log(low), np.log(high)))) for low, high in SIZES)
    return Case(
        ["lstm", "gru", "simple"][seed % 3],
        *sizes,
        ragged=bool(rng.integers(2)),
        resets=bool(rng.integers(2)),
        dropout=[None, "each step", "variational"][rng.integers(3)],
        direction=["forward", "reverse", "both"][rng.integers(3)],
    )


SIZES = (30, 1024), (1, 300), (1, 40)  # Of units, rows and steps.


@pytest.mark.parametrize("case", [*VARIANTS, *map(drawn, range(15))], ids=str)
def test_against_the_reference(case):
    case = case._replace(steps=case.steps + 20 * (case.steps > 1))
    check(case, "fused", scales=[1.0] if case.dtype == "float16" else [1e-10, 1e-5, 1.0, 1e6])


@pytest.mark.parametrize("hidden", [20, 200, 600])
@pytest.mark.parametrize("name", EXTREMES)
def test_magnitudes_beyond_float16(name, hidden):
    check_extreme(name, "fused", hidden=hidden)


@pytest.mark.parametrize("hidden", [64, 192, 512, 1024])
def test_repeats_are_bit_identical(hidden):
    arguments, options = Case("lstm", hidden, 150, 60, ragged=True, direction="both").arguments()
    run = differentiated("fused", options)
    first, same = run(arguments), jax.jit(lambda *pair: jax.tree.map(jnp.array_equal, *pair))
    for _ in range(30):
        assert jax.tree.all(same(run(arguments), first))


def test_wide_layers_that_may_run_at_once_and_in_a_loop():
    """Each needs most of the GPU, and a mailbox of its own that is empty at every launch."""
    layers = [Case("gru", 1000).arguments()[0][0] for _ in range(3)]

    def run(engine):
        def each(inputs):
            return [layer(inputs * (k + 1), engine=engine) for k, layer in enumerate(layers)]

        with jax.default_matmul_precision("highest" if engine == "reference" else "default"):
            return jax.lax.map(each, normal(0, 3, 64, 5, 3))

    assert_accurate(run("fused"), run("reference"))
