"""How the blocks of a team send each other float32 values, with no fence and no flag to wait for.

The last bit of each value tells the turn, and receivers read until they see it. Turns use two
slots alternately. Two are enough because every block hears from every other: before it can post
turn t + 2 it has their turn t + 1, which they computed from what they read at turn t.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array
from jaxrnn.engines.fused import _mosaic
from jaxrnn.engines.fused._mosaic import Index, Ref
from jaxrnn.engines.fused._plan import Plan
from jaxrnn.engines.fused._team import Place, deal


def mailbox_type(plan: Plan, teams: int) -> jax.ShapeDtypeStruct:
    """`[team, receiver, slot, sender, row, unit]`, without the axes that the plan does not need."""
    senders, units = (1, plan.width) if plan.gathers else (plan.blocks, plan.units)
    # A cluster has an inbox in each block, whose rows are padded against bank conflicts.
    owners, padding = ((1, 1), 8) if plan.clustered else ((teams, senders), 0)
    return jax.ShapeDtypeStruct((*owners, 2, senders, plan.rows, units + padding), jnp.int32)


class Mailbox:
    def __init__(self, plan: Plan, place: Place, ref: Ref) -> None:
        self.plan, self.place, self.ref = plan, place, ref
        if plan.clustered:
            self._clear()

    def post(self, turn: Array, values: Sequence[Array], index: Index, to: Array | None) -> None:
        """Puts neighbours at `(sender, row, unit)` in the inbox of one block, or of all."""
        words = [lax.bitcast_convert_type(value, jnp.int32) & -2 | _tag(turn) for value in values]
        index = self.place.team, 0 if to is None else to, turn & 1, *index
        receivers = range(self.plan.blocks) if to is None else [to]
        for block in receivers if self.plan.clustered else [None]:
            _mosaic.store(self.ref, index, words, volatile=True, block=block)

    def collect(self, turn: Array, indices: Sequence[Index], count: int) -> list[Array]:
        """`count` neighbours at each index, once the warp has them all."""
        inbox = self.place.team, self.place.block, turn & 1

        def attempt() -> tuple[Array, list[Array]]:
            words = [
                word ^ _tag(turn)
                for index in indices
                for word in _mosaic.load(self.ref, (*inbox, *index), count, volatile=True)
            ]
            stale = functools.reduce(operator.or_, words) & 1 != 0
            return stale, [lax.bitcast_convert_type(word, jnp.float32) for word in words]

        return _mosaic.poll(attempt, count * len(indices))

    def close(self) -> None:
        """A block's shared memory must outlive the mail to it."""
        if self.plan.clustered:
            _mosaic.sync_cluster()

    def _clear(self) -> None:
        def clear(quad: Array) -> None:
            _mosaic.store(self.ref, (0, 0, 0, 0, 0, 4 * quad), [jnp.int32(0)] * 4)

        busy, quads = deal(math.prod(self.ref.shape) // 4, self.place.thread, self.plan.threads)
        for quad in quads:
            _mosaic.when(busy, functools.partial(clear, quad))
        _mosaic.sync_cluster()


def _tag(turn: Array) -> Array:
    """One in a slot's first use, since the slots begin as zeros."""
    return (turn >> 1) & 1 ^ 1
