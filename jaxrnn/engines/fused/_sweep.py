"""What the fused kernel computes, and the same in ordinary JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array
from jaxrnn.engines._recurrence import Recurrence

Tiles = Sequence[Array]  # For each gate, `[row, unit]`; in the kernel, one element of that.


class Handover(NamedTuple):
    """What a step leaves to the next: a carry, and the operands of the recurrent product."""

    carry: Tiles
    operands: Tiles


class Operands(NamedTuple):
    """
    Attributes:
        matrix: `[operand gate, unit, product gate, unit]`.
        vectors: Biases, `[gate, unit]`.
        first: What the first step is handed.
        streams: What each step reads, `[row, time, gate, unit]`. One unit serves all units.
    """

    matrix: Array
    vectors: dict[str, Array]
    first: Handover
    streams: dict[str, Array]


class Results(NamedTuple):
    """What the last step handed over, and what each step wrote."""

    last: Handover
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


def multiply(recurrence: Recurrence, operands: Tiles, matrix: Array) -> Tiles:
    products = recurrence.dot(jnp.stack(operands, 1), matrix, ((1, 2), (0, 1)))
    return jnp.unstack(products, axis=1)


def sweeps_in_xla(sweep: Sweep, operands: Operands) -> Results:
    """Several sweeps, along a leading axis of all arrays."""
    return jax.vmap(lambda one: _one_sweep(sweep, one))(operands)


def _one_sweep(sweep: Sweep, operands: Operands) -> Results:
    matrix, vectors, first, streams = operands

    def tiles(array: Array) -> Tiles:
        return [jnp.broadcast_to(a, first.carry[0].shape) for a in jnp.unstack(array, axis=-2)]

    def body(handover: Handover, now: dict[str, Array]) -> tuple[Handover, dict[str, Array]]:
        products = multiply(sweep.recurrence, handover.operands, matrix)
        handover, written = sweep.step(handover, products, jax.tree.map(tiles, now | vectors))
        return handover, {name: jnp.stack(parts, 1) for name, parts in written.items()}

    def swapped(arrays: dict[str, Array]) -> dict[str, Array]:
        return jax.tree.map(lambda a: a.swapaxes(0, 1), arrays)

    last, written = lax.scan(body, first, swapped(streams), reverse=sweep.descending)
    return Results(last, swapped(written))
