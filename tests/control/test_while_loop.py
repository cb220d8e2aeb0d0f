import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxrnn
from jaxrnn.control._bounded import _tree_sizes
from tests.control.helpers import drawn, exported, row_of, stacked, summed, weigh
from tests.support import assert_close, compilations, normal

BATCH, MAX_STEPS = 4, 11
LINEAR = drawn(lambda rngs: nnx.Linear(3, 3, rngs=rngs))


def has_fuel(carry):
    return carry[1] > 0


@jax.jit
def body(linear, carry):
    """NaN once the fuel is gone."""
    h, fuel = carry
    h = jnp.tanh(linear(h) / jnp.sqrt(fuel - 0.5))
    return (h, fuel - 1), h[:2]


def loss(linear, h, fuel):
    step = functools.partial(body, linear)
    result = jaxrnn.while_loop(has_fuel, step, (h, fuel), max_steps=MAX_STEPS, has_outputs=True)
    return weigh(result.carry[0], result.outputs), result


def python_loss(linear, h, fuel):
    carry, outputs = (h, fuel), []
    while np.asarray(carry[1]) > 0 and len(outputs) < MAX_STEPS:
        carry, y = body(linear, carry)
        outputs.append(y)
    steps = len(outputs)
    outputs += [np.zeros(2, np.float32)] * (MAX_STEPS - steps)
    return weigh(carry[0], outputs), (carry, outputs, steps)


forward, gradient = jax.jit(loss), jax.jit(jax.grad(loss, (0, 1), has_aux=True))


@given(arrays(np.int32, BATCH, elements=st.integers(0, MAX_STEPS + 2), fill=st.nothing()))
@example(np.int32([0, 0, 0, 0]))
@example(np.int32([0, 11, 12, 1]))
def test_equals_a_python_loop_in_values_and_gradients(fuel):
    h = normal(0, BATCH, 3)
    rows = [
        jax.grad(python_loss, (0, 1), has_aux=True)(LINEAR, *row_of((h, fuel), row))
        for row in range(BATCH)
    ]
    expected = stacked([(carry, np.stack(ys), steps) for _, (carry, ys, steps) in rows])
    (d_linear, d_h), differentiated = gradient(LINEAR, h, fuel)
    for result in (forward(LINEAR, h, fuel)[1], differentiated):
        assert_close(result[:3], expected)
        assert result.finished.tolist() == (fuel <= MAX_STEPS).tolist()
    assert_close(d_linear, summed([d[0] for d, _ in rows]))
    assert_close(d_h, stacked([d[1] for d, _ in rows]))


def power(x, times, max_steps=20):
    """`x ** times`, by a body that is NaN when no step is left."""
    return jaxrnn.while_loop(
        has_fuel, lambda c: (c[0] * x * c[1] / c[1], c[1] - 1), (1, times), max_steps=max_steps
    ).carry[0]


def test_second_derivatives_in_a_deep_tree():
    times = np.int32([0, 3, 140])
    hessian = jax.jit(jax.hessian(lambda x: power(x, times, max_steps=300)))(1.0)
    assert_close(hessian, times * (times - 1))


def test_gradient_under_vmap_where_one_batch_never_starts():
    times, x = np.int32([[0, 0], [2, 3], [0, 1]]), np.float32([np.nan, 2, 3])
    slope = jax.jit(jax.grad(lambda x, scale: jax.vmap(power)(scale * x, times).sum(), 1))
    assert_close(slope(np.nan_to_num(x), 1.0), 2 * 2**2 + 3 * 2**3 + 3.0)
    each = jax.jit(jax.vmap(jax.grad(lambda x, times: power(x, times).sum())))
    assert_close(each(x, times), np.array([0, 2 * 2 + 3 * 4, 1]))


def test_the_work_stops_with_the_last_example():
    calls = []

    def halve(x):
        jax.debug.callback(lambda: calls.append(1))
        return x / 2

    def run(x):
        return jaxrnn.while_loop(lambda x: x > 1, halve, x, max_steps=100_000).carry.sum()

    x = np.float32([3, 8])
    jax.block_until_ready(run(x)), jax.effects_barrier()
    assert len(calls) == 3
    assert_close(jax.jit(jax.grad(run))(x), np.array([1 / 4, 1 / 8])), jax.effects_barrier()
    assert len(calls) < 60


def test_the_tree_of_scans_covers_max_steps_closely():
    for max_steps in [*range(300), 1000, 2049, 10**6]:
        assert max_steps <= math.prod(_tree_sizes(max_steps)) <= max_steps * 1.25 + 1


def test_keys_may_be_carried_and_unjitted_calls_compile_once():
    def draw(carry):
        key, use = jax.random.split(carry[0])
        return key, jax.random.uniform(use)

    def first_large(keys):
        return jaxrnn.while_loop(lambda c: c[1] < 0.8, draw, (keys, 0.0), max_steps=99)

    keys, others = (jax.random.split(jax.random.key(seed), 5) for seed in range(2))
    first_large(keys)
    with compilations() as seen:
        result = first_large(others)
    assert not seen
    assert min(result.carry[1].tolist()) >= 0.8
    assert len(set(result.steps.tolist())) > 1


def test_no_steps_allowed():
    result = jaxrnn.while_loop(
        lambda x: x > 1, lambda x: (x, x), np.float32([0, 2]), max_steps=0, has_outputs=True
    )
    assert_close(result, (np.array([0, 2]), np.zeros((2, 0)), np.zeros(2), np.array([1, 0])))


def test_the_gradient_exports_for_any_batch():
    slope = jax.grad(lambda x, times: power(x, times).sum())
    program = exported(slope, ("", "float32"), ("batch", "int32"))
    assert_close(program.call(np.float32(2), np.int32([0, 3, 1])), 13)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"init": 1.0}, ValueError, "needs a leading batch axis"),
        ({"init": (np.ones(2), np.ones(3))}, ValueError, "batch axis of size 2"),
        ({"cond": lambda x: x > 0}, TypeError, "one bool for one example"),
        ({"cond": jnp.sum}, TypeError, "one bool for one example"),
        ({"max_steps": -1}, ValueError, "max_steps must be"),
        ({"max_steps": 2.5}, ValueError, "max_steps must be"),
        ({"has_outputs": True}, TypeError, r"pair \(carry, outputs\)"),
        ({"body": lambda x: (x, x)}, ValueError, "returned one of shape"),
    ],
)
def test_bad_input_is_named(change, error, message):
    usual = {"cond": lambda x: x[0] > 0, "body": jnp.sin, "init": np.ones((2, 3)), "max_steps": 3}
    with pytest.raises(error, match=message):
        jaxrnn.while_loop(**usual | change)
