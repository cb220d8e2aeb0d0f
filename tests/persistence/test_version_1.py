"""A file written by the first release. It must load for ever: never write it again."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from tests.persistence.helpers import contents

FILE = Path(__file__).parents[1] / "data" / "version_1.safetensors"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(inputs, kernel, recurrent_kernel, bias):
    c = h = np.zeros(3)
    for x in inputs:
        i, f, g, o = np.split(x @ kernel + h @ recurrent_kernel + bias, 4)
        c = np.clip(sigmoid(f) * c + sigmoid(i) * np.tanh(g), -0.5, 0.5)
        h = sigmoid(o) * np.tanh(c)
        yield x + h


def elman(inputs, kernel, bias):
    h = np.zeros(3)
    for x in inputs:
        h = np.maximum(x @ kernel + h @ kernel + bias, 0)
        yield h


def test_it_computes_what_its_tensors_say():
    tensors = {name: value.astype(np.float64) for name, value in contents(FILE)[0].items()}
    names = ("kernel", "recurrent_kernel", "bias")
    weights = [tensors[f"layers.0.backward_rnn.cell.cell.cell.{name}"] for name in names]
    inputs = np.random.default_rng(0).normal(size=(5, 3))
    both = np.add(list(lstm(inputs, *weights)), list(lstm(inputs[::-1], *weights))[::-1])
    last = [tensors[f"layers.1.cell.cell.cells.0.{name}"] for name in ("kernel", "bias")]
    outputs = jaxrnn.load(FILE)(inputs[None].astype(np.float32))
    np.testing.assert_allclose(outputs[0], list(elman(both, *last)), atol=1e-5)


def test_it_keeps_sharing_rates_dtypes_and_placement():
    both, last = jaxrnn.load(FILE).layers
    dropout, (cell,) = both.forward_rnn.cell, last.cell.cell.cells
    assert both.forward_rnn is both.backward_rnn
    assert (dropout.deterministic, dropout.variational) == (True, True)
    assert (dropout.input_rate, dropout.state_rate) == (jnp.asarray(0.25), 0.5)
    assert cell.kernel is cell.recurrent_kernel
    assert (cell.kernel.dtype, cell.precision) == (jnp.bfloat16, jax.lax.Precision.HIGHEST)
    assert last.cell.placement == jax.devices("cpu")[0]
