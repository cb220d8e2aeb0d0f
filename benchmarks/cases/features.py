"""Every cell option and kind of layer under jit, small and large, beside Flax.

Where Flax lacks a feature, the peer is the same cell in `nnx.RNN`, or the model written in Flax.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import interop
import jaxrnn
from benchmarks.case import Candidates, Case
from benchmarks.layers import Shape, Work, flax_layer

SHAPES = [Shape(4, 30, 24, 24), Shape(48, 120, 192, 192)]
_FEW_WIDE_ROWS = Shape(8, 100, 128, 128)


def _same_cell(make: Callable[..., Any], shape: Shape, work: Work) -> Candidates:
    cell = make(shape.inputs, shape.hidden, rngs=nnx.Rngs(0))
    return {"jaxrnn": work.of_module(jaxrnn.RNN(cell)), "Flax": work.of_module(nnx.RNN(cell))}


def _projected_lstm(inputs: int, hidden: int, *, rngs: nnx.Rngs) -> jaxrnn.LSTMCell:
    return jaxrnn.LSTMCell(inputs, 2 * hidden, projection_features=hidden, rngs=rngs)


class _MinimalGRU(nnx.RNNCellBase):
    """Stands for users' own cells."""

    num_feature_axes = 1

    def __init__(self, inputs: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(inputs + hidden, 2 * hidden, rngs=rngs)

    def initialize_carry(self, input_shape: tuple[int, ...], rngs: Any = None) -> jax.Array:
        return jnp.zeros((*input_shape[:-1], self.linear.out_features // 2))

    def __call__(self, carry: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        gate, new = jnp.split(self.linear(jnp.concatenate([inputs, carry], -1)), 2, -1)
        carry += jax.nn.sigmoid(gate) * (jnp.tanh(new) - carry)
        return carry, carry


def _converted(theirs: nnx.Module, work: Work, **options: Any) -> Candidates:
    ours = interop.from_flax(theirs)
    return {"jaxrnn": work.of_module(ours, **options), "Flax": work.of_module(theirs, **options)}


def _simple(shape: Shape, work: Work) -> Candidates:
    return _converted(flax_layer(shape, nnx.SimpleCell), work)


def _reversed(shape: Shape, work: Work) -> Candidates:
    return _converted(flax_layer(shape), work, reverse=True)


def _bidirectional(shape: Shape, work: Work) -> Candidates:
    return _converted(nnx.Bidirectional(flax_layer(shape), flax_layer(shape, seed=1)), work)


def _time_major(shape: Shape, work: Work) -> Candidates:
    return _converted(
        flax_layer(shape), jax.tree.map(lambda a: a.swapaxes(0, 1), work), time_major=True
    )


def _bfloat16(shape: Shape, work: Work) -> Candidates:
    options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    ours = jaxrnn.RNN(jaxrnn.LSTMCell(shape.inputs, shape.hidden, **options))
    theirs = nnx.RNN(nnx.OptimizedLSTMCell(shape.inputs, shape.hidden, **options))
    return {"jaxrnn": work.of_module(ours), "Flax": work.of_module(theirs)}


class _Flagged(nnx.RNNCellBase):
    """How Flax users skip or reset: the flag travels as a last input feature."""

    num_feature_axes = 1

    def __init__(self, cell: nnx.RNNCellBase, *, resets: bool) -> None:
        self.cell, self.resets = cell, resets

    def initialize_carry(self, input_shape: tuple[int, ...], rngs: Any = None) -> Any:
        return self.cell.initialize_carry(input_shape, rngs)

    def __call__(self, carry: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
        flag, inputs = inputs[:, -1:] > 0, inputs[:, :-1]
        if self.resets:
            return self.cell(jax.tree.map(lambda a: jnp.where(flag, 0, a), carry), inputs)
        new, outputs = self.cell(carry, inputs)
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), new, carry), flag * outputs


def _with_flags(name: str, share: float, shape: Shape, work: Work) -> Candidates:
    flags = jnp.asarray(np.random.default_rng(1).random(shape[:2]) < share)
    theirs = flax_layer(shape)
    flagged = nnx.RNN(_Flagged(theirs.cell, resets=name == "resets"))
    peer = nnx.Sequential(lambda x, **_: jnp.concatenate([x, flags[..., None]], -1), flagged)
    ours = work.of_module(interop.from_flax(theirs), **{name: flags})
    return {"jaxrnn": ours, "Flax": work.of_module(peer)}


class _WithMemory(nnx.RNNCellBase):
    """Flax's RNN takes no constants, so the cell holds them."""

    num_feature_axes = 1

    def __init__(self, cell: jaxrnn.AttentionWrapper, memory: jax.Array) -> None:
        self.cell, self.constants = cell, nnx.data(cell.prepare(memory))

    def initialize_carry(self, input_shape: tuple[int, ...], rngs: Any = None) -> Any:
        return self.cell.initialize_carry(input_shape, constants=self.constants)

    def __call__(self, carry: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
        return self.cell(carry, inputs, constants=self.constants)


def _attention(shape: Shape, work: Work) -> Candidates:
    """The inputs are also the memory."""
    rngs, width = nnx.Rngs(0), shape.hidden
    inner = jaxrnn.LSTMCell(shape.inputs + width, width, rngs=rngs)
    score = jaxrnn.LuongAttention(width, shape.inputs, rngs=rngs)
    cell = jaxrnn.AttentionWrapper(inner, score, attention_features=width, rngs=rngs)

    def ours(cell: Any, inputs: jax.Array, _: None) -> jax.Array:
        return jaxrnn.dynamic_rnn(cell, inputs, constants=cell.prepare(inputs))[1]

    def theirs(cell: Any, inputs: jax.Array, _: None) -> jax.Array:
        return nnx.RNN(_WithMemory(cell, inputs))(inputs)

    return {"jaxrnn": work.of_function(ours, cell), "Flax": work.of_function(theirs, cell)}


FEATURES: dict[str, Callable[[Shape, Work], Candidates]] = {
    "SimpleRNN": _simple,
    "peepholes and clip": functools.partial(
        _same_cell, functools.partial(jaxrnn.LSTMCell, use_peepholes=True, cell_clip=3)
    ),
    "projection": functools.partial(_same_cell, _projected_lstm),
    "reset before": functools.partial(
        _same_cell, functools.partial(jaxrnn.GRUCell, reset_after=False)
    ),
    "own cell": functools.partial(_same_cell, _MinimalGRU),
    "own cell, ragged": functools.partial(_same_cell, _MinimalGRU),
    "attention": _attention,
    "reverse": _reversed,
    "time major": _time_major,
    "bidirectional, ragged": _bidirectional,
    "mask with holes": functools.partial(_with_flags, "mask", 0.8),
    "resets": functools.partial(_with_flags, "resets", 0.05),
    "bfloat16": _bfloat16,
}


def cases() -> Iterator[Case]:
    every = itertools.product(FEATURES, ("forward", "training"), SHAPES)
    for name, mode, shape in [*every, ("own cell", "training", _FEW_WIDE_ROWS)]:
        width = 2 * shape.hidden if "bidirectional" in name else 0
        work = Work.draw(shape, training=mode == "training", ragged="ragged" in name, width=width)
        compared = None if name == "bfloat16" else work.compared
        yield Case(
            f"{name}, {mode} {shape}", functools.partial(FEATURES[name], shape, work), compared
        )
