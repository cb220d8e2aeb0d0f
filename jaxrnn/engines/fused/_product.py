"""The recurrent product inside the kernel, which the blocks of a cluster compute together."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn._types import Array
from jaxrnn.engines.fused import _mosaic
from jaxrnn.engines.fused._mosaic import LAYOUT, Ref, shared
from jaxrnn.engines.fused._plan import TILE, UNITS, Plan
from jaxrnn.engines.fused._scaling import scales
from jaxrnn.engines.fused._sweep import Tiles


def arrange(plan: Plan, matrix: Array, dtype: Any) -> tuple[Array, Array]:
    """`(pieces of all blocks, what their products must be multiplied by)`."""
    matrix = matrix.astype(dtype).astype(jnp.float32)
    up = down = jnp.float32(1)
    if dtype != jnp.bfloat16:  # Which has the range of float32.
        dtype = jnp.float16
        up, down = scales(jnp.abs(matrix).max(where=jnp.isfinite(matrix), initial=0))
    groups, replicas = plan.groups, plan.replicas
    if plan.gathers:
        pieces = matrix.reshape(plan.pieces, groups, UNITS, replicas, -1).transpose(1, 3, 0, 2, 4)
    else:
        pieces = matrix.reshape(replicas, plan.pieces, UNITS, -1, groups, UNITS)
        pieces = pieces.transpose(4, 0, 1, 2, 3, 5)
    return (pieces * up).astype(dtype).reshape(-1, UNITS, plan.depth), down[None]


class Mailbox(NamedTuple):
    """Tiles from other blocks, in two slots that turns use alternately.

    Two are enough because a block hears from exactly those that it writes to: before it can post
    turn t + 2 it has their turn t + 1, which they computed from what they read at turn t.
    """

    slots: Ref
    flags: Ref

    @classmethod
    def scratch(cls, tiles: int) -> Mailbox:
        return cls(shared((2, tiles, *TILE)), _mosaic.flags(2))

    def post(self, turn: Array, tile: Array, position: Any, block: Array) -> None:
        _mosaic.post(tile, self.slots.at[turn & 1], position, self.flags.at[turn & 1], block)

    def collect(self, turn: Array) -> Tiles:
        inbox = self.slots.at[turn & 1]
        _mosaic.await_full(inbox, self.flags.at[turn & 1], turn >> 1)
        return [plgpu.load(inbox.at[k], layout=LAYOUT) for k in range(inbox.shape[0])]


class Scratch(NamedTuple):
    operand: Ref
    weights: tuple[Ref, Ref] | None  # Those that are not in registers, and their barrier.
    from_peers: Mailbox | None
    from_replica: Mailbox | None

    @classmethod
    def of(cls, plan: Plan, dtype: Any) -> Scratch:
        rest = plan.pieces - plan.pieces_in_registers
        return cls(
            shared((plan.depth, TILE[1]), dtype),
            (shared((rest, UNITS, plan.depth), dtype), plgpu.Barrier()) if rest else None,
            Mailbox.scratch(plan.peers) if plan.peers > 1 else None,
            Mailbox.scratch(plan.product_gates) if plan.replicas > 1 else None,
        )


class Product:
    """One block's share. Other work hides the time between `start` and `finish`."""

    def __init__(self, plan: Plan, block: Array, pieces: Ref, down: Ref, scratch: Scratch) -> None:
        self.plan, self.scratch, self.down = plan, scratch, down[0]
        first, held = block * plan.pieces, plan.pieces_in_registers
        self.weights = [
            plgpu.load(pieces.at[first + k], layout=LAYOUT, optimized=False) for k in range(held)
        ]
        if scratch.weights is not None:
            (buffer, loaded), rest = scratch.weights, plan.pieces - held
            plgpu.copy_gmem_to_smem(pieces.at[pl.ds(first + held, rest)], buffer, loaded)
            plgpu.barrier_wait(loaded)
            self.weights += [buffer.at[k] for k in range(rest)]
        if mailboxes := [m for m in (scratch.from_peers, scratch.from_replica) if m is not None]:
            _mosaic.open_flags(*(m.flags.at[slot] for m in mailboxes for slot in range(2)))

        # A replica serves one half of the groups, through their replicas that serve its own half.
        replicas, peers = jnp.int32(plan.replicas), jnp.int32(plan.peers)
        group, replica = lax.div(block, replicas), lax.rem(block, replicas)
        half, self.position = lax.div(group, peers), lax.rem(group, peers)
        self.peers = [(replica * peers + k) * replicas + half for k in range(plan.peers)]
        self.other_replica = block ^ 1

    def start(self, turn: Array, operands: Tiles) -> None:
        if (mailbox := self.scratch.from_peers) is not None:
            tiles = [*operands] * self.plan.peers if self.plan.gathers else self._multiply(operands)
            for tile, peer in zip(tiles, self.peers, strict=True):
                mailbox.post(turn, tile, self.position, peer)

    def finish(self, turn: Array, operands: Tiles) -> Tiles:
        """The products of the `operands` with which this turn was started."""
        if (mailbox := self.scratch.from_peers) is None:
            return self._multiply(operands)
        tiles = mailbox.collect(turn)
        tiles = self._multiply(tiles) if self.plan.gathers else [functools.reduce(jnp.add, tiles)]
        if (mailbox := self.scratch.from_replica) is None:
            return tiles
        for gate, tile in enumerate(tiles):
            mailbox.post(turn, tile, gate, self.other_replica)
        # A sum of two is the same in either order, so the replicas never drift apart.
        return list(map(jnp.add, tiles, mailbox.collect(turn)))

    def _multiply(self, tiles: Tiles) -> Tiles:
        """Each piece times the stacked tiles. A barrier must separate two calls."""
        operand = self.scratch.operand
        if scaled := operand.dtype == jnp.float16:
            largest = functools.reduce(jnp.maximum, map(jnp.abs, tiles)).max(0)
            up, down = (spread(by_row, axis=1) for by_row in scales(largest))
            tiles = [tile * up for tile in tiles]
        for k, tile in enumerate(tiles):
            operand[pl.ds(k * UNITS, UNITS)] = tile.astype(operand.dtype)
        plgpu.commit_smem()

        def accumulate(*accumulators: Ref) -> Tiles:
            for accumulator, piece in zip(accumulators, self.weights, strict=True):
                plgpu.wgmma(accumulator, piece, operand)
            return [accumulator[...] for accumulator in accumulators]

        products = pl.run_scoped(accumulate, *[plgpu.ACC(TILE, jnp.float32)] * len(self.weights))
        # One factor after the other, since their product may underflow where the result does not.
        return [tile * self.down * down for tile in products] if scaled else products


def spread(vector: Array, *, axis: int) -> Array:
    """A tile that repeats `vector`, which lies along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, TILE, (axis,)), LAYOUT)
