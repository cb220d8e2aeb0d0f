"""Modules with random weights and biases, and inputs for them."""

from functools import partial

import jax
import numpy as np

import jaxrnn
from tests import support

INPUTS = support.normal(0, 4, 6, support.FEATURES)
LENGTHS = np.array([6, 2, 0, 5], np.int32)
MASK = np.arange(6) < LENGTHS[:, None]


def randomised(module):
    support.randomized(module).eval()
    return module


simple, lstm, gru = (
    partial(support.new, kind) for kind in (jaxrnn.SimpleRNNCell, jaxrnn.LSTMCell, jaxrnn.GRUCell)
)


def both(forward, backward, **options):
    return jaxrnn.Bidirectional(jaxrnn.RNN(forward), jaxrnn.RNN(backward), **options)


def stack(*parts):
    return jaxrnn.StackedRNN([p if hasattr(p, "return_carry") else jaxrnn.RNN(p) for p in parts])


def outputs_of(module, inputs=INPUTS, lengths=LENGTHS):
    layer = module if hasattr(module, "return_carry") else jaxrnn.RNN(module)
    return layer(inputs, seq_lengths=lengths)


def assert_close(actual, expected):
    """Also requires that there was something to compare."""
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(expected))
    support.assert_close(actual, expected)
