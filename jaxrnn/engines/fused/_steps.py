"""One forward and one backward step of the fused kernel, made from a cell's equations.

Both are elementwise. Their streams "restart" and "scale" describe the step that is read next,
whose operand must be ready before that step begins.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrnn._context import rescale
from jaxrnn._masking import select, zero_skipped
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._recurrence import Gates, Products, Recurrence, State
from jaxrnn.engines.fused._sweep import Handover, Tiles

Given = dict[str, Tiles]


def forward_step(
    recurrence: Recurrence, save: bool, handover: Handover, products: Tiles, given: Given
) -> tuple[Handover, Given]:
    projected = _biased(given["projected"], given.get("input bias"))
    computed = _Computed(_biased(products, given.get("recurrent bias")))
    following, output = _advance(recurrence, handover.carry, projected, computed, given)
    written: Given = {"outputs": (output.astype(recurrence.dtype),)}
    if save:
        saved = {"kept": computed.in_order(), "operands": handover.operands}
        if len(handover.carry) > 1 or "scale" in given:  # Otherwise it is the operand.
            saved["memory"] = handover.carry[:1]
        # Zeros at skipped steps, where a NaN would spoil the gradients of other steps and rows.
        written |= zero_skipped(_flag(given, "live"), saved)
    return following, written


def backward_step(
    recurrence: Recurrence, later: Handover, products: Tiles, given: Given
) -> tuple[Handover, Given]:
    """The carry is the cotangent of the state, and `products` is that of the next operand."""

    def replay(start: State, kept: Gates) -> PyTree:
        return _advance(recurrence, start, [None] * recurrence.gate_count, _Saved(kept), given)

    start = (*given["memory"], *map(jnp.zeros_like, later.carry[1:]))
    cotangents = Handover(tuple(later.carry), tuple(products)), given["d outputs"][0]
    d_start, d_kept = jax.vjp(replay, start, tuple(given["kept"]))[1](cotangents)
    if len(d_kept) == recurrence.gate_count:  # Each gate kept the sum of its two parts.
        return Handover(d_start, d_kept), {"d products": d_kept}
    d_projected, d_products = _split_cotangents(recurrence, d_kept)
    return Handover(d_start, d_products), {"d products": d_products, "d projected": d_projected}


def hand_over(state: State, restart: Array | None, scale: Array | None) -> Handover:
    start = tuple(state) if restart is None else zero_skipped(~restart, tuple(state))
    return Handover(start, (rescale(start[-1], scale),))


def _split_cotangents(recurrence: Recurrence, d_kept: Tiles) -> tuple[Gates, Gates]:
    """Those of the input projection and of the recurrent product, whose sums were kept."""
    zeros = (jnp.zeros_like(d_kept[0]),) * recurrence.gate_count

    def keep(projected: Gates, products: Gates) -> Gates:
        computed = _Computed(products)
        recurrence.equations(zeros[:1], zeros[0], projected, {}, computed)
        return computed.in_order()

    return jax.vjp(keep, zeros, zeros)[1](tuple(d_kept))


def _advance(
    recurrence: Recurrence, start: Tiles, projected: PyTree, products: Products, given: Given
) -> tuple[Handover, Array]:
    live, (scale,) = _flag(given, "live"), given.get("scale", (None,))
    # Only the first leaf is saved: the equations read the others through the product alone.
    new = recurrence.equations((start[0],), start[-1], projected, {}, products)
    state = select(live, tuple(new), tuple(start))
    return hand_over(state, _flag(given, "restart"), scale), zero_skipped(live, new[-1])


def _flag(given: Given, name: str) -> Array | None:
    return given[name][0] > 0 if name in given else None


def _biased(blocks: Tiles, bias: Tiles | None) -> Gates:
    return tuple(blocks if bias is None else map(operator.add, blocks, bias))


class _Computed(Products):
    """A recurrent product that the kernel has made already."""

    def __init__(self, blocks: Gates) -> None:
        self.computed = blocks
        self.kept = {}

    def blocks(self, name: str, operand: Array, count: int) -> Gates:
        return self.computed

    def in_order(self) -> Gates:
        return sum(self.kept.values(), ())


class _Saved(Products):
    """Hands out again, in the same order, what the forward step kept."""

    def __init__(self, kept: Gates) -> None:
        self.next: Callable[[], Array] = iter(kept).__next__

    def __call__(self, name: str, operand: Array, *addends: Array | None) -> Gates:
        return tuple(self.next() for _ in addends)

    def keep(self, name: str, *blocks: Array) -> Gates:
        return tuple(self.next() for _ in blocks)
