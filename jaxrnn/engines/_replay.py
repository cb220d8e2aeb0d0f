"""Differentiates one step's equations at the values that the forward pass saved."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._masking import zero_skipped
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._recurrence import Affine, Gates, Multiply, Products, Recurrence, State, Weights


class Factors(NamedTuple):
    """What the gradients of the kernels and of the inputs are products of."""

    operands: dict[str, Array]
    d_products: dict[str, Array]
    d_projection: Array | None  # None where it equals d_products["hidden"].


def pull_back(
    recurrence: Recurrence,
    weights: Weights,
    multiply_transposed: Multiply,
    start: State,
    kept: dict[str, Gates],
    scale: Array | None,
    d_new: State,
    live: Array | None,
) -> tuple[State, dict[str, Array], Factors]:
    """The cotangents of the state and, row by row, of the pointwise weights; then the factors.

    The factors and pointwise cotangents are zero in rows that are not `live`, whatever was saved.
    """

    def replay(state: State, pointwise: PyTree, blocks: Gates, kept: PyTree) -> PyTree:
        products = _Replay(weights, multiply_transposed, kept, live)
        unbiased = Weights(Affine(weights.input.kernel), weights.recurrent, pointwise)
        return recurrence.advance(unbiased, state, blocks, scale, products), products.operands

    by_row = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (len(start[0]), *a.shape)), weights.pointwise
    )
    blocks = zero_projection(recurrence, weights, start)
    _, pull, operands = jax.vjp(replay, start, by_row, blocks, kept, has_aux=True)
    d_start, d_pointwise, d_blocks, d_kept = pull(d_new)
    d_products = {name: _join(live, d_kept[name]) for name in operands}
    shared = adds_whole_projection(recurrence, weights, kept)
    d_projection = None if shared else _join(live, d_blocks)
    operands, d_pointwise = zero_skipped(live, (operands, d_pointwise))
    return d_start, d_pointwise, Factors(operands, d_products, d_projection)


def adds_whole_projection(recurrence: Recurrence, weights: Weights, kept: dict[str, Gates]) -> bool:
    """Whether the equations use the input projection only as the hidden product's addends."""
    return len(kept["hidden"]) == recurrence.gate_count and kept.keys() == weights.recurrent.keys()


def zero_projection(recurrence: Recurrence, weights: Weights, state: State) -> Gates:
    shape = (len(state[0]), weights.input.kernel.shape[-1] // recurrence.gate_count)
    return (jnp.zeros_like(state[0], shape=shape),) * recurrence.gate_count


def _join(live: Array | None, blocks: Gates) -> Array:
    return jnp.concatenate(zero_skipped(live, blocks), -1)


class _Replay(Products):
    """Returns the saved values, and passes cotangents on as the real products would."""

    def __init__(
        self,
        weights: Weights,
        multiply_transposed: Multiply,
        saved: dict[str, Gates],
        live: Array | None,
    ) -> None:
        super().__init__(weights, multiply_transposed)
        self.saved = saved
        self.live = live
        self.operands: dict[str, Array] = {}

    def __call__(self, name: str, operand: Array, *addends: Array | None) -> Gates:
        # Not through `self` or the addends, which hold tracers that must not outlive the replay.
        multiply, live, added = self.multiply, self.live, [a is not None for a in addends]

        def pull(_: None, d_blocks: Gates) -> PyTree:
            d_operand = multiply(name, _join(live, d_blocks))
            d_addends = (d if a else None for a, d in zip(added, d_blocks, strict=True))
            return d_blocks, d_operand, tuple(d_addends)

        replay = jax.custom_vjp(lambda blocks, operand, addends: blocks)
        replay.defvjp(lambda blocks, operand, addends: (blocks, None), pull)
        self.operands[name] = operand
        return replay(self.saved[name], operand, addends)

    def keep(self, name: str, *blocks: Array) -> Gates:
        # The blocks are zeros here, and only collect the cotangents.
        return tuple(map(jnp.add, blocks, self.saved[name]))
