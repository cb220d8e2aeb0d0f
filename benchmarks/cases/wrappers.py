"""Training three LSTM layers with dropout and residuals, beside the bare stack and Flax.

Flax has no state dropout, so its model is the same in both variants.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

import interop
import jaxrnn
from benchmarks.case import Candidates, Case
from benchmarks.cases import features, layer
from benchmarks.layers import Shape, Work, flax_layer

RATE = 0.2
VARIANTS = {"wrapped": 0.0, "with state dropout": RATE}


def cases() -> Iterator[Case]:
    for name, given in itertools.product(VARIANTS, [*layer.shapes(), *features.SHAPES]):
        shape = given._replace(inputs=given.hidden)
        build = functools.partial(
            _candidates, VARIANTS[name], shape, Work.draw(shape, training=True)
        )
        yield Case(f"{name} {shape}", build, compared=None, group=name)


class _FlaxStack(nnx.Module):
    """Three residual layers with dropout on inputs and outputs, as written in Flax."""

    def __init__(self, shape: Shape) -> None:
        self.layers = nnx.List(flax_layer(shape, seed=seed) for seed in range(3))
        self.dropout = nnx.Dropout(RATE)

    def __call__(self, inputs: jax.Array, seq_lengths: Any, rngs: jax.Array) -> jax.Array:
        for rnn, keys in zip(self.layers, jax.random.split(rngs, (3, 2)), strict=True):
            outputs = rnn(self.dropout(inputs, rngs=keys[0]), seq_lengths=seq_lengths)
            inputs += self.dropout(outputs, rngs=keys[1])
        return inputs


def _candidates(state_rate: float, shape: Shape, work: Work) -> Candidates:
    theirs, key = _FlaxStack(shape), jax.random.key(0)
    cells = [interop.from_flax(layer).cell for layer in theirs.layers]
    rates = {"input_rate": RATE, "output_rate": RATE, "state_rate": state_rate}
    wrapped = (jaxrnn.ResidualWrapper(jaxrnn.DropoutWrapper(cell, **rates)) for cell in cells)
    return {
        "jaxrnn": work.of_module(jaxrnn.RNN(jaxrnn.MultiRNNCell(wrapped)), rngs=key),
        "bare stack": work.of_module(jaxrnn.RNN(jaxrnn.MultiRNNCell(cells))),
        "Flax": work.of_module(theirs, rngs=key),
    }
