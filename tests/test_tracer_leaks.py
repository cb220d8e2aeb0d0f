"""Users' own test suites often run under `jax.checking_leaks`."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxrnn
from jaxrnn.engines._segmented import SEGMENT_STEPS
from tests.support import assert_close, make, new, normal, weighted_sum

WIDTH, LENGTHS = 4, [3, 0]


def long_stack(cell, inputs):
    steps = jnp.tile(inputs, (1, SEGMENT_STEPS // 2, 1))
    return jaxrnn.dynamic_rnn(jaxrnn.MultiRNNCell([cell, cell]), steps)[0]


def scan(cell, inputs):
    return jaxrnn.scan(cell, inputs[:, 0], inputs, seq_lengths=LENGTHS)


def while_loop(cell, inputs):
    def body(carry):
        return cell(carry, carry)[0]

    return jaxrnn.while_loop(lambda h: h[0] < 9, body, inputs[:, 0], max_steps=3).carry


def switch(cell, inputs):
    return jaxrnn.switch([1, 0], [lambda x: cell(x, x)[0], jnp.sin], inputs[:, 0])


CALLS = {
    "dense": jaxrnn.dynamic_rnn,
    "ragged": functools.partial(jaxrnn.dynamic_rnn, seq_lengths=LENGTHS),
    "remat": functools.partial(jaxrnn.dynamic_rnn, remat=True),
    **{fn.__name__: fn for fn in (long_stack, scan, while_loop, switch)},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("built_in", [True, False])
def test_a_gradient_leaks_no_tracer(built_in, call):
    cell = make("gru", WIDTH, WIDTH) if built_in else new(nnx.GRUCell, WIDTH, WIDTH)
    gradient = jax.grad(lambda *a: weighted_sum(CALLS[call](*a)), (0, 1))
    inputs = normal(0, len(LENGTHS), 5, WIDTH)
    with jax.checking_leaks():
        found = gradient(cell, inputs)
    assert_close(found, gradient(cell, inputs))


def test_saving_and_loading_leak_no_tracer(tmp_path):
    layer, path = jaxrnn.RNN(make("lstm")), tmp_path / "layer.safetensors"
    with jax.checking_leaks():
        jaxrnn.save(layer, path)
        loaded = jaxrnn.load(path)
    assert_close(loaded, layer)
