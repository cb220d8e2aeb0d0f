"""The recurrent product inside the kernel, which the blocks of a team compute together.

A turn is `offer` by the threads that own elements, `multiply` by all, and `result` by the owners.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._types import Array
from jaxrnn.engines.fused import _mosaic
from jaxrnn.engines.fused._mail import Mailbox
from jaxrnn.engines.fused._mosaic import Ref
from jaxrnn.engines.fused._plan import WARP, Plan
from jaxrnn.engines.fused._scaling import exponent_of, factor_down, factor_up
from jaxrnn.engines.fused._team import Place, deal, split

_WORDS_AT_ONCE = 32  # Of mail. Each takes a register.


def arrange(plan: Plan, matrix: Array, dtype: Any) -> tuple[Array, Array]:
    """The matrix in 16 bits as `[gate, unit, operand]`, and the factor of each product.

    A padded unit copies the last real one, and nothing reads it.
    """
    matrix = matrix.astype(dtype).astype(jnp.float32).transpose(2, 3, 1, 0)
    down = jnp.ones(matrix.shape[:2], jnp.float32)
    if dtype != jnp.bfloat16:  # Which has the range of float32.
        exponent, dtype = exponent_of(jnp.abs(matrix).max((2, 3))), jnp.float16
        matrix = matrix * factor_up(exponent)[..., None, None]
        down = factor_down(exponent, first=False)
    none, more = (0, 0), (0, plan.width - matrix.shape[1])
    matrix = jnp.pad(jnp.pad(matrix, (none, more, none, none), "edge"), (none, none, more, none))
    return matrix.astype(dtype).reshape(*matrix.shape[:2], -1), down


class Buffers(NamedTuple):
    """In shared memory. Rows are padded against bank conflicts."""

    operands: Ref
    factors: Ref  # What the product of each segment must be multiplied by.
    sums: Ref | None  # Of each slab, where they stay in the block.

    @classmethod
    def types(cls, plan: Plan, dtype: Any) -> Buffers:
        sums = jax.ShapeDtypeStruct((plan.slabs, plan.rows, plan.height + 8), jnp.float32)
        return cls(
            jax.ShapeDtypeStruct((plan.rows, plan.depth + 8), dtype),
            jax.ShapeDtypeStruct((plan.depth // plan.segment, plan.rows), jnp.float32),
            None if plan.scatters else sums,
        )


class Product:
    """One thread's share. Rows and units count from the block's first."""

    def __init__(
        self, plan: Plan, place: Place, matrix: Ref, buffers: Buffers, mailbox: Mailbox
    ) -> None:
        self.plan, self.place, self.buffers, self.mailbox = plan, place, buffers, mailbox
        self.dtype, self.scaled = matrix.dtype, matrix.dtype == jnp.float16
        self.warp, self.lane = split(place.thread, WARP)
        self.lane_group, self.lane_rank = split(self.lane, 4)

        # A warp has one band of the outputs and one slab of the sum.
        bands, slab_depth = plan.warps // plan.slabs, plan.depth // plan.slabs
        self.slab, band = split(self.warp, bands)
        band_height = plan.height // bands
        # Outputs and operands may be in any order, so a thread takes neighbours.
        self.run = 4 if band_height % 32 == 0 else 2
        self.runs = [
            band * band_height + self.lane_group * self.run + start
            for start in range(0, band_height, 8 * self.run)
        ]
        self.span = math.gcd(slab_depth, plan.segment)
        self.words = 4 if self.span % 32 == 0 else 2
        self.first_operand = self.slab * slab_depth + self.lane_rank * 2 * self.words
        self.starts = range(0, slab_depth, 8 * self.words)
        self.weights = [
            self._weights(matrix, run + k) for run in self.runs for k in range(self.run)
        ]

    def offer(self, turn: Array, row: Array, unit: Array, operands: Sequence[Array]) -> None:
        plan = self.plan
        if plan.gathers:
            index = 0, row, self.place.block * plan.units + unit
            self.mailbox.post(turn, operands, index, to=None)
        else:
            self._stage(row, unit * plan.operand_gates, operands)

    def multiply(self, turn: Array) -> None:
        plan = self.plan
        if plan.gathers:
            busy, segments = deal(plan.rows * plan.depth // plan.segment, self.warp, plan.warps)
            _mosaic.when(busy, lambda: self._gather(turn, segments))
        _mosaic.sync_block()
        for first_row in range(0, plan.rows, 8):
            self._multiply_rows(turn, first_row)
        _mosaic.sync_block()

    def result(self, turn: Array, row: Array, unit: Array) -> list[Array]:
        """The product of each gate, but for the factor that `arrange` gave."""
        plan = self.plan
        if plan.scatters:
            indices = [(sender, row, unit) for sender in range(plan.blocks)]
            parts = _in_batches(indices, _WORDS_AT_ONCE)
            return [_sum([_sum(self.mailbox.collect(turn, part, 1)) for part in parts])]
        return [
            _sum([_mosaic.load(self.buffers.sums, (k, row, at))[0] for k in range(plan.slabs)])
            for at in (unit + gate * plan.units for gate in range(plan.product_gates))
        ]

    def _weights(self, matrix: Ref, output: Array) -> dict[int, list[Array]]:
        plan, place = self.plan, self.place
        if plan.scatters:
            gate, unit, first = jnp.int32(0), output, place.block * plan.depth + self.first_operand
        else:
            gate, unit = split(output, plan.units)
            unit, first = place.block * plan.units + unit, self.first_operand
        line = place.sweep, gate, unit
        return {start: self._load_words(matrix, *line, first + start) for start in self.starts}

    def _load_words(self, ref: Ref, *index: Array | int) -> list[Array]:
        return _mosaic.load(ref, index, self.words, dtype=jnp.int32)

    def _gather(self, turn: Array, segments: list[Array]) -> None:
        plan = self.plan
        for batch in _in_batches(segments, _WORDS_AT_ONCE // 4):
            places = [split((segment * WARP + self.lane) * 4, plan.depth) for segment in batch]
            values = self.mailbox.collect(turn, [(0, *place) for place in places], 4)
            for place, operands in zip(places, _in_batches(values, 4), strict=True):
                self._stage(*place, operands)

    def _stage(self, row: Array, position: Array, operands: Sequence[Array]) -> None:
        """Puts each thread's neighbouring operands where the tensor cores read them."""
        plan, buffers = self.plan, self.buffers
        if self.scaled:
            own = exponent_of(functools.reduce(jnp.maximum, map(jnp.abs, operands)))
            if plan.segment == WARP * len(operands):
                exponent = _mosaic.warp_max(own)
            else:  # The warp holds two rows.
                low = self.lane < WARP // 2
                first, second = (_mosaic.warp_max(jnp.where(half, own, 0)) for half in (low, ~low))
                exponent = jnp.where(low, first, second)
            operands = [operand * factor_up(exponent) for operand in operands]
            factor = factor_down(exponent, first=True)
            _mosaic.store(buffers.factors, (split(position, plan.segment)[0], row), [factor])
        size = math.gcd(len(operands), 4)
        for k in range(0, len(operands), size):
            _mosaic.store(buffers.operands, (row, position + k), operands[k : k + size])

    def _multiply_rows(self, turn: Array, first_row: int) -> None:
        """Eight rows. The first four take the even columns, so that few rows need half the work."""
        plan, zero = self.plan, jnp.float32(0)

        def existing(row: Array) -> Array:
            return row if first_row + 8 <= plan.rows else jnp.minimum(row, plan.rows - 1)

        pair, odd = split(self.lane_group, 2)
        read = existing(first_row + pair + 4 * odd)
        rows = [first + self.lane_rank for first in range(first_row, plan.rows, 4)[:2]]
        totals: list[list[Array]] = [[] for _ in rows]
        for starts in _in_batches(self.starts, self.span // self.starts.step):
            segment = split(self.first_operand + starts[0], plan.segment)[0]
            factors = [self._factor(segment, existing(row)) for row in rows]
            sums = [[zero] * 4] * (len(self.weights) // 2)
            for start in starts:
                words = self._load_words(self.buffers.operands, read, self.first_operand + start)
                for k in range(0, self.words, 2):
                    for tile, (upper, lower) in enumerate(_in_batches(self.weights, 2)):
                        weights = [line[start][j] for j in (k, k + 1) for line in (upper, lower)]
                        sums[tile] = _mosaic.mma(self.dtype, weights, words[k : k + 2], sums[tile])
            for column, factor in enumerate(factors):
                found = [value * factor for tile in sums for value in tile[column::2]]
                totals[column] = list(map(operator.add, totals[column], found)) or found
        for column, (row, values) in enumerate(zip(rows, totals, strict=True)):
            exists = first_row + 4 * column + 4 <= plan.rows or row < plan.rows
            _mosaic.when(exists, functools.partial(self._deliver, turn, row, values))

    def _factor(self, segment: Array, row: Array) -> Array | float:
        # Volatile, or the compiler would move the load behind the products.
        index = segment, row
        return _mosaic.load(self.buffers.factors, index, volatile=True)[0] if self.scaled else 1.0

    def _deliver(self, turn: Array, row: Array, values: list[Array]) -> None:
        for output, run in zip(self.runs, _in_batches(values, self.run), strict=True):
            if self.plan.scatters:
                receiver, unit = split(output, self.plan.units)
                self.mailbox.post(turn, run, (self.place.block, row, unit), to=receiver)
            else:
                _mosaic.store(self.buffers.sums, (self.slab, row, output), run)


def _in_batches(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _sum(values: Sequence[Array]) -> Array:
    """As a tree, whose additions do not wait for each other."""
    half = len(values) // 2
    return _sum(values[:half]) + _sum(values[half:]) if half else values[0]
