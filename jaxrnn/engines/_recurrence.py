"""The form in which a built-in cell hands its equations to an engine.

A step is an input projection, which is parallel over time, one or two recurrent products, and
elementwise work. The equations ask a `Products` object for the matrix products, so each engine
can compute, save or replay them in its own way while the equations exist once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._types import Array

State = tuple[Array, ...]
Axes = tuple[int, ...]
Gates = tuple[Array, ...]
Multiply = Callable[[str, Array], Array]  # (name of a recurrent kernel, operand) -> product


class Affine(NamedTuple):
    kernel: Array
    bias: Array | None = None


class Weights(NamedTuple):
    """`recurrent` holds the products inside the loop; `pointwise`, vectors such as peepholes."""

    input: Affine
    recurrent: dict[str, Affine]
    pointwise: dict[str, Array]


class Rows(NamedTuple):
    """The operands that have a batch axis, which comes first."""

    state: State
    inputs: Array  # [batch, time, features]
    scale: Array | None  # [batch, time or 1, features]; the state dropout mask
    mask: Array | None  # [batch, time]
    restarts: Array | None  # [batch, time]


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A cell without its weights.

    Attributes:
        equations: `(state, h, gates, pointwise, products) -> state`. `h` is the last leaf of the
            state after state dropout, and `gates` is the input projection. The last leaf of the
            new state is the output. Nonlinear functions may see only the state and what
            `products` returns.
        gate_count: How many blocks the input projection has.
        dtype: Of the operands of products, and of the outputs.
        state_dtype: Of the state and of all elementwise work.
    """

    equations: Callable[[State, Array, Gates, dict[str, Array], Products], State]
    gate_count: int
    dtype: np.dtype
    state_dtype: np.dtype
    precision: Any

    def dot(self, left: Array, right: Array, contract: tuple[Axes, Axes] | None = None) -> Array:
        """`left @ right`, or the product over the `contract` axes of each."""
        axes = contract or ((left.ndim - 1,), (0,))
        return lax.dot_general(
            left.astype(self.dtype),
            right.astype(self.dtype),
            (axes, ((), ())),
            precision=self.precision,
            preferred_element_type=self.state_dtype,
        )

    def advance(
        self,
        weights: Weights,
        state: State,
        projected: Sequence[Array],
        scale: Array | None,
        products: Products,
    ) -> State:
        """One step from the blocks of `inputs @ kernel`; `scale` is the state dropout mask."""
        h = state[-1] if scale is None else state[-1] * scale
        gates = add_bias(projected, weights.input.bias)
        pointwise = {k: lax.broadcast_to_rank(v, h.ndim) for k, v in weights.pointwise.items()}
        return self.equations(state, h, gates, pointwise, products)

    def step(self, weights: Weights, state: State, inputs: Array, scale: Array | None) -> State:
        # Split first, a constant bias would become a buffer for each gate, which slows small calls.
        kernel, bias = weights.input
        (projected,) = add_bias([self.dot(inputs, kernel)], bias)
        gates = jnp.split(projected, self.gate_count, -1)
        weights = weights._replace(input=Affine(kernel))
        return self.advance(weights, state, gates, scale, self.products(weights))

    def products(self, weights: Weights) -> Products:
        return Products(weights, lambda name, a: self.dot(a, weights.recurrent[name].kernel))


class Products:
    """Computes the recurrent products of one step, and notes what a backward pass would need."""

    def __init__(self, weights: Weights, multiply: Multiply) -> None:
        self.weights = weights
        self.multiply = multiply
        self.kept: dict[str, Gates] = {}

    def __call__(self, name: str, operand: Array, *addends: Array | None) -> Gates:
        """The blocks of `operand @ kernel + bias`, one for each addend and with it added."""
        pairs = zip(self.blocks(name, operand, len(addends)), addends, strict=True)
        return self.keep(name, *(block if a is None else block + a for block, a in pairs))

    def blocks(self, name: str, operand: Array, count: int) -> Gates:
        blocks = jnp.split(self.multiply(name, operand), count, -1)
        return add_bias(blocks, self.weights.recurrent[name].bias)

    def keep(self, name: str, *blocks: Array) -> Gates:
        """Marks blocks of the input projection that enter the equations outside any product."""
        self.kept[name] = blocks
        return blocks


def add_bias(blocks: Sequence[Array], bias: Array | None) -> Gates:
    if bias is None:
        return tuple(blocks)
    pairs = zip(blocks, jnp.split(bias, len(blocks)), strict=True)
    return tuple(block + lax.broadcast_to_rank(part, block.ndim) for block, part in pairs)
