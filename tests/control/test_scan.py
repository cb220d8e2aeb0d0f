import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxrnn
from tests.control.helpers import drawn, exported, row_of, stacked, summed, weigh
from tests.support import assert_close, compilations, normal

BATCH, STEPS = 4, 5
LINEAR = drawn(lambda rngs: nnx.Linear(3, 3, rngs=rngs))


def step(linear, carry, x):
    """NaN on zero, on one, and on an integer that is zero."""
    h = jnp.tanh(linear(carry["h"]) * jnp.log(x["value"] - 1.5) / x["count"])
    return {"h": h, "n": carry["n"] + 1}, (h.sum(), h[:2])


@functools.partial(jax.jit, static_argnums=0)
def batched(reverse, linear, h, value, count, **flags):
    def loss(linear, h, value):
        init, xs = {"h": h, "n": 0}, {"value": value, "count": count}
        result = jaxrnn.scan(functools.partial(step, linear), init, xs, reverse=reverse, **flags)
        return weigh(result[0]["h"], result[1]), result

    return jax.grad(loss, (0, 1, 2), has_aux=True)(linear, h, value)


@jax.jit
def one_step(linear, carry, value, count, t):
    return step(linear, carry, {"value": value[t], "count": count[t]})


def python_loop(reverse, linear, h, value, count, valid, resets):
    segments = np.cumsum(resets)

    def loss(linear, h, value):
        carry = init = {"h": h, "n": np.int32(0)}
        ys = [(np.float32(0), np.zeros(2, np.float32))] * STEPS
        times = np.flatnonzero(valid)[:: -1 if reverse else 1]
        for before, t in zip([times[:1], *times], times, strict=False):
            start = carry if segments[before] == segments[t] else init
            carry, ys[t] = one_step(linear, start, value, count, t)
        return weigh(carry["h"], ys), (carry, ys)

    gradients, (carry, ys) = jax.grad(loss, (0, 1, 2), has_aux=True)(linear, h, value)
    return gradients, (carry, stacked(ys))


FLAGS = arrays(bool, (BATCH, STEPS), fill=st.nothing())
ALL = np.ones((BATCH, STEPS), bool)


@given(arrays(np.int32, BATCH, elements=st.integers(0, STEPS)), FLAGS, FLAGS, st.booleans())
@example(np.zeros(BATCH, np.int32), ALL, ~ALL, False)
@example(np.array([0, 5, 3, 1], np.int32), ALL, ~ALL, True)
def test_equals_a_python_loop_in_values_and_gradients(lengths, holes, resets, reverse):
    mask = ~holes if not holes.all() else holes
    valid = mask & (np.arange(STEPS) < lengths[:, None])
    h = normal(0, BATCH, 3)
    value = np.where(valid[..., None], 2 + normal(1, BATCH, STEPS, 3) ** 2, np.nan)
    count = valid.astype(np.int32) * 2
    gradients, results = batched(
        reverse, LINEAR, h, value, count, seq_lengths=lengths, mask=mask, resets=resets
    )
    rows = [
        python_loop(reverse, LINEAR, *row_of((h, value, count, valid, resets), row))
        for row in range(BATCH)
    ]
    assert_close(results, stacked([result for _, result in rows]))
    assert_close(gradients[0], summed([gradient[0] for gradient, _ in rows]))
    assert_close(gradients[1:], stacked([gradient[1:] for gradient, _ in rows]))


def test_unjitted_calls_compile_once_and_see_new_parameters():
    linear, xs = drawn(lambda rngs: nnx.Linear(1, 1, rngs=rngs)), np.ones((2, 3, 1), "f")

    def total(lengths, factor=1.0):
        def add(total, x):
            return total + factor * linear(x)[0], None

        return jaxrnn.scan(add, 0.0, xs, seq_lengths=lengths)[0]

    total([3, 3])
    linear.kernel[...], linear.bias[...] = 2 * jnp.ones((1, 1)), jnp.ones(1)
    with compilations() as seen:
        changed = total([1, 2])
    assert not seen
    assert_close(changed, np.array([3, 6]))
    assert_close(total([1, 2], factor=2.0), np.array([6, 12]))


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_zero_steps_and_zero_rows(shape):
    init, lengths = normal(0, shape[0]), np.zeros(shape[0], int)
    carry, ys = jaxrnn.scan(lambda s, x: (s + x, s), init, np.ones(shape), seq_lengths=lengths)
    assert_close((carry, ys), (init, np.zeros(shape)))


def test_one_export_serves_any_batch_and_length():
    def totals(xs, lengths):
        return jaxrnn.scan(lambda s, x: (s + x, None), 0, xs, seq_lengths=lengths)[0]

    program = exported(totals, ("batch, time", "float32"), ("batch", "int32"))
    assert_close(program.call(np.ones((3, 4), "f"), np.int32([4, 0, 2])), np.array([4, 0, 2]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"xs": np.ones(2)}, ValueError, r"\[batch, time\]"),
        ({"xs": (np.ones((2, 3)), np.ones((2, 4)))}, ValueError, "share their leading axes"),
        ({"init": np.ones(5)}, ValueError, "batch axis of size 2"),
        ({"seq_lengths": [1, 4]}, ValueError, "holds 4"),
        ({"step": lambda s, x: s + x}, TypeError, r"pair \(carry, outputs\)"),
        ({"step": lambda s, x: (s[None], x)}, ValueError, r"shape \(\) and returned .* \(1,\)"),
        ({"step": lambda s, x: ({"b": x}, x), "init": {"a": 0}}, ValueError, "same keys"),
    ],
)
def test_bad_input_is_named(change, error, message):
    usual = {"step": lambda s, x: (s, x), "init": 0.0, "xs": np.ones((2, 3))}
    with pytest.raises(error, match=message):
        jaxrnn.scan(**usual | change)
