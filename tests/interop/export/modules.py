"""Modules with random weights and biases, and inputs for them."""

import jax
import numpy as np
from flax import nnx

import jaxrnn

WIDTH = 3
INPUTS = np.random.default_rng(0).standard_normal((4, 6, WIDTH)).astype(np.float32)
LENGTHS = np.array([6, 2, 0, 5], np.int32)
MASK = np.arange(6) < LENGTHS[:, None]


def randomised(module, seed=0):
    rng = np.random.default_rng(seed)
    state = nnx.state(module, nnx.Param)

    def draw(array):
        return jax.device_put((0.5 * rng.standard_normal(array.shape)).astype(array.dtype))

    nnx.update(module, jax.tree.map(draw, state))
    module.eval()
    return module


def _cell(cls):
    # Drawing orthogonal matrices would take longer than most of the tests.
    zeros = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), nnx.initializers.zeros)
    return lambda d=WIDTH, h=5, **options: cls(d, h, rngs=nnx.Rngs(0), **zeros, **options)


simple, lstm, gru = map(_cell, (jaxrnn.SimpleRNNCell, jaxrnn.LSTMCell, jaxrnn.GRUCell))


def both(forward, backward, **options):
    return jaxrnn.Bidirectional(jaxrnn.RNN(forward), jaxrnn.RNN(backward), **options)


def stack(*parts):
    return jaxrnn.StackedRNN([p if hasattr(p, "return_carry") else jaxrnn.RNN(p) for p in parts])


def outputs_of(module, inputs=INPUTS, lengths=LENGTHS):
    layer = module if hasattr(module, "return_carry") else jaxrnn.RNN(module)
    return layer(inputs, seq_lengths=lengths)


def assert_close(actual, expected):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert [np.shape(a) for a in actual] == [np.shape(e) for e in expected]
    for a, e in zip(actual, expected, strict=True):
        assert np.isfinite(e).all() and np.abs(e).max() > 0
        np.testing.assert_allclose(np.asarray(a), e, atol=1e-5, rtol=1e-5)
