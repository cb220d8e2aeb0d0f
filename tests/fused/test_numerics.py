"""The kernel's scaling and its own elementwise functions, as ordinary JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrnn.engines.fused._elementwise import call_rewritten
from jaxrnn.engines.fused._scaling import exponent_of, factor_down, factor_up


def rewritten(fn, x):
    return call_rewritten(fn, x, lambda _: x)


@jax.jit
def factors(largest):
    exponent = exponent_of(largest)
    return factor_up(exponent), *(factor_down(exponent, first=first) for first in (True, False))


@settings(max_examples=200)
@given(st.floats(2.0**-126, 2.0**127, width=32))
def test_scaling_is_exact_and_fills_the_range_of_float16(largest):
    up, first, second = map(float, factors(np.float32(largest)))
    assert up * first * up * second == 1 and np.frexp(up)[0] == 0.5
    assert (2**14 if largest >= 2**-98 else 2**-14) <= largest * up < 2**15


@pytest.mark.parametrize("largest", [0, 1e-45, 1e-37, np.inf, np.nan])
def test_scales_are_normal_numbers_whatever_the_values(largest):
    up, first, _ = map(float, factors(jnp.float32(largest)))
    assert up * first == 2**-14 and min(up, first) >= np.finfo(np.float32).tiny


@pytest.mark.parametrize(
    ("fn", "exact"),
    [(jnp.tanh, np.tanh), (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)))],
    ids=["tanh", "sigmoid"],
)
def test_functions_keep_their_relative_accuracy(fn, exact):
    x = np.concatenate([np.geomspace(1e-30, 60, 5000), np.linspace(0, 3, 5000)])
    x = np.concatenate([x, -x, [0, np.inf, -np.inf, np.nan]]).astype(np.float32)
    assert "exp2" in str(jax.make_jaxpr(lambda x: rewritten(fn, x))(x))
    np.testing.assert_allclose(rewritten(fn, x), exact(x.astype(np.float64)), rtol=1e-5)


@pytest.mark.parametrize("exponent", range(-2, 3))
def test_powers(exponent):
    x = np.float32([-3, 0.5, 7])
    found = rewritten(lambda x: jax.lax.integer_pow(x, exponent), x)
    np.testing.assert_allclose(found, x.astype(np.float64) ** exponent, rtol=1e-6)


def test_what_needs_no_argument_is_computed_before_it_is_obtained():
    def obtain(early):
        np.testing.assert_allclose(early, [np.tanh(2)], rtol=1e-5)
        return jnp.float32(3)

    found = call_rewritten(lambda x: x * jnp.tanh(jnp.float32(2)), jnp.float32(0), obtain)
    np.testing.assert_allclose(found, 3 * np.tanh(2), rtol=1e-5)
