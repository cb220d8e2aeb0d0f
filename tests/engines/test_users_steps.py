"""Where an engine runs a user's step in its own way, transformations still see the step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify, io_callback

import jaxrnn
from jaxrnn.engines._segmented import SEGMENT_STEPS
from tests.support import assert_close, make, normal, weighted_sum

WIDTH = 2  # As many as there are rows and mapped examples, so that mixed-up axes still fit.
KERNELS = 0.4 * normal(0, WIDTH, WIDTH, WIDTH)
WAYS = {
    "long stack": (2 * SEGMENT_STEPS + 3, {}),
    "remat": (7, {"remat": True}),
    "padding": (7, {"seq_lengths": 5}),
    "dense": (7, {}),
}
each_way = pytest.mark.parametrize("way", WAYS)


class Cell(nnx.Module):
    num_feature_axes = 1

    def __init__(self, kernel, hook):
        self.kernel, self.hook = nnx.Param(kernel), hook

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.zeros(input_shape)

    def __call__(self, carry, inputs):
        carry = jnp.tanh(0.5 * carry + self.hook(inputs @ self.kernel[...]))
        return carry, carry


@jax.custom_vjp
def halved_gradient(values):
    return values


halved_gradient.defvjp(lambda values: (values, None), lambda _, pulled: (pulled / 2,))


def through_a_ref(values):
    ref = jax.new_ref(values)
    ref[...] *= 2
    return ref[...]


def run(way, hook, kernel, batch_shape=(WIDTH,), **options):
    """Only the second layer depends on `kernel`."""
    steps, given = WAYS[way]
    if "seq_lengths" in given:
        given = {"seq_lengths": np.full(batch_shape, given["seq_lengths"])}
    stack = jaxrnn.MultiRNNCell([make("gru", WIDTH, WIDTH), Cell(kernel, hook)])
    return jaxrnn.dynamic_rnn(stack, normal(1, *batch_shape, steps, WIDTH), **given | options)


def plainly(way, hook, kernel, **options):
    return run(way, hook, kernel, **options, engine="reference", remat=False)


@each_way
@pytest.mark.parametrize(
    ("hook", "batch_shape"), [(jnp.sin, ()), (halved_gradient, (WIDTH,))], ids=["no batch", "vjp"]
)
def test_gradient_of_vmap(way, hook, batch_shape):
    def differentiate(fn):
        mapped = jax.vmap(functools.partial(fn, way, hook, batch_shape=batch_shape))
        return jax.grad(lambda kernels: weighted_sum(mapped(kernels)))(KERNELS)

    assert_close(differentiate(run), differentiate(plainly), 1e-4)


@each_way
def test_gradient_through_a_local_ref(way):
    def differentiate(fn):
        return jax.grad(lambda kernel: weighted_sum(fn(way, through_a_ref, kernel)))(KERNELS[0])

    assert_close(differentiate(run), differentiate(plainly), 1e-4)


@each_way
def test_the_named_axis_of_vmap(way):
    def mapped(fn):
        hook = functools.partial(jax.lax.pmean, axis_name="examples")
        return jax.vmap(functools.partial(fn, way, hook), axis_name="examples")(KERNELS)

    assert_close(mapped(run), mapped(plainly))


@each_way
def test_ordered_callbacks_see_every_step(way):
    seen = []

    def hook(values):
        jax.debug.callback(seen.append, values, ordered=True)
        return values

    run(way, hook, KERNELS[0])
    jax.effects_barrier()
    assert len(seen) == WAYS[way][0]


@each_way
def test_checks_are_not_lost(way):
    def hook(values):
        checkify.debug_check(jnp.isfinite(values).all(), "not finite")
        return values

    error, _ = checkify.checkify(functools.partial(run, way, hook))(KERNELS[0] * np.nan)
    assert "not finite" in error.get()


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(jax.debug.callback, lambda _: None, ordered=True),
        functools.partial(io_callback, lambda _: None, None),
    ],
    ids=["ordered", "io"],
)
def test_remat_saves_memory_in_spite_of_a_callback(call):
    def hook(values):
        call(jax.lax.stop_gradient(values))
        return values

    inputs = normal(0, 4, 900, WIDTH)

    def kept(remat):
        def loss(kernel):
            return jaxrnn.dynamic_rnn(Cell(kernel, hook), inputs, remat=remat)[0].sum()

        pull = jax.eval_shape(lambda kernel: jax.vjp(loss, kernel)[1], KERNELS[0])
        return sum(leaf.size for leaf in jax.tree.leaves(pull))

    positions, carries = 900, 32 * 4 * WIDTH  # One for each of 30 segments, and both ends.
    assert kept(True) <= inputs.size + positions + carries < kept(False)


def test_a_loop_without_steps_under_vmap():
    def start(values):
        return jaxrnn.while_loop(lambda h: h.sum() > 0, jnp.sin, values, max_steps=0).carry

    mapped = jax.jit(jax.vmap(start, in_axes=2, out_axes=2))
    assert_close(jax.grad(lambda a: (mapped(a) * KERNELS).sum())(KERNELS), KERNELS)
