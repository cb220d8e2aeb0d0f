"""What the fused kernel computes, and the same in ordinary JAX.

Arrays are `[gate, unit, time, row]`, or `[gate, unit, row]` for one step. With the units first,
the weights are the wide operand of the tensor cores and the batch is their narrow one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array, PyTree
from jaxrnn.engines._recurrence import Recurrence

Tiles = Sequence[Array]  # One `[unit, row]` array for each gate.


class Handover(NamedTuple):
    """What a step leaves to the next: a carry, and the operands of the recurrent product."""

    carry: PyTree
    operands: PyTree


class Operands(NamedTuple):
    """
    Attributes:
        matrix: `[product gate, unit, operand gate, unit]`.
        vectors: Biases, `[gate, unit]`.
        first: What the first step is handed.
        streams: What each step reads. A stream with one unit serves all units.
    """

    matrix: Array
    vectors: dict[str, Array]
    first: Handover
    streams: dict[str, Array]


class Results(NamedTuple):
    """The last step's carry, the products of its operands, and what each step wrote."""

    carry: Array
    products: Array
    streams: dict[str, Array]


Step = Callable[[Handover, Tiles, dict[str, Tiles]], tuple[Handover, dict[str, Tiles]]]


class Sweep(NamedTuple):
    """A loop that alternates one matrix product with an elementwise step.

    Attributes:
        step: `(handover, products, vectors and streams by name) -> (handover, streams)`.
        recurrence: Gives the types of the product.
        descending: Whether time runs from last to first.
    """

    step: Step
    recurrence: Recurrence
    descending: bool


def sweeps_in_xla(sweep: Sweep, operands: Operands) -> Results:
    """Several sweeps, along a leading axis of all arrays."""
    return jax.vmap(lambda one: _one_sweep(sweep, one))(operands)


def _one_sweep(sweep: Sweep, operands: Operands) -> Results:
    matrix, vectors, first, streams = operands

    def multiply(handover: Handover) -> Array:
        return sweep.recurrence.dot(matrix, handover.operands, ((2, 3), (0, 1)))

    def tiles(array: Array) -> Tiles:
        return tuple(jnp.broadcast_to(tile, first.carry.shape[1:]) for tile in array)

    def body(handover: Handover, now: dict[str, Array]) -> PyTree:
        given = now | {name: vector[..., None] for name, vector in vectors.items()}
        handover, written = sweep.step(*jax.tree.map(tiles, (handover, multiply(handover), given)))
        stacked = {name: jnp.stack(parts) for name, parts in written.items()}
        return Handover(*map(jnp.stack, handover)), stacked

    by_time = jax.tree.map(lambda a: jnp.moveaxis(a, 2, 0), streams)
    last, written = lax.scan(body, first, by_time, reverse=sweep.descending)
    written = jax.tree.map(lambda a: jnp.moveaxis(a, 0, 2), written)
    return Results(last.carry, multiply(last), written)
