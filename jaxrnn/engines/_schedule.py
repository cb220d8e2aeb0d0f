"""The order in which the tuned scan visits steps and rows, chosen for each platform.

Time runs in chunks, with one matrix product per chunk for everything that is parallel over time.
An accelerator wants one chunk, a CPU chunks that stay in its cache. A CPU also skips the chunks
that hold no valid step and, if the rows are sorted by length, computes in each of the others only
the leading rows that it needs, rounded up to one of a few tiers.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._types import Array, PyTree
from jaxrnn.engines._program import Target
from jaxrnn.engines._windows import Chunk, put

_CPU_CHUNK_ROWS = 700  # Steps times batch.
_CPU_WIDE_CHUNK_ROWS = 400  # As fast for a wide layer, in less memory.
_CPU_WIDE_UNITS = 256
_CPU_RAGGED_CHUNK_ROWS = 250
_CPU_RAGGED_CHUNK_STEPS = 16
_CPU_LARGE_KERNEL = 3 * 128**2
_CPU_STEPWISE_ROWS = 12
_CPU_STEPWISE_KERNEL = 6 * 192**2
_CPU_CACHED_KERNEL = 8 * 384**2
_STEPWISE_LSTM_ROWS = range(24, 49)
_STEPWISE_LSTM_KERNELS = range(8 * 160**2, 8 * 224**2 + 1)
_ACCELERATOR_UNROLL = 8


@dataclasses.dataclass(frozen=True)
class Schedule:
    on_cpu: bool
    batch: int
    steps: int
    chunk_size: int
    unroll: int
    tiers: tuple[int, ...]  # Ascending row counts; empty if every chunk runs every row.

    @classmethod
    def choose(
        cls,
        target: Target,
        batch: int,
        steps: int,
        *,
        units: int,
        skips: bool,
        rows_sorted: bool,
        unroll: int | None,
    ) -> Schedule:
        on_cpu = target.on_cpu
        if not on_cpu or (unroll or 1) > 1:
            unroll = _ACCELERATOR_UNROLL if unroll is None else unroll or 1
            return cls(on_cpu, batch, steps, steps, unroll, ())
        size = (_CPU_WIDE_CHUNK_ROWS if units >= _CPU_WIDE_UNITS else _CPU_CHUNK_ROWS) / batch
        tiers: tuple[int, ...] = ()
        # Under vmap, a loop whose length depends on the data copies its buffers at each turn.
        if skips and not target.mapped and steps > _CPU_RAGGED_CHUNK_STEPS:
            eighths = (1, 2, 4, 6, 8) if rows_sorted else (8,)
            tiers = tuple(sorted({math.ceil(batch * share / 8) for share in eighths}))
            size = min(
                _CPU_RAGGED_CHUNK_ROWS / batch if rows_sorted else size, _CPU_RAGGED_CHUNK_STEPS
            )
        return cls(on_cpu, batch, steps, _size_near(size, steps), 1, tiers)

    @property
    def chunk_count(self) -> int:
        return math.ceil(self.steps / self.chunk_size)

    @property
    def overlaps(self) -> bool:
        return self.steps % self.chunk_size != 0

    def puts_kernel_first(self, rows: int, kernel_size: int) -> bool:
        """Whether to compute `h @ U` as `(U.T @ h.T).T`.

        A CPU product repacks its right operand on every call, so that should be the small one.
        With many rows or a small kernel the transposes cost more than the packing, and so does a
        number of rows that leaves part of a vector register empty.
        """
        pays = rows <= 64 and rows % 8 == 0 and kernel_size >= _CPU_LARGE_KERNEL and self.steps >= 8
        return pays and self._rearranges_products

    def for_inference(self, kernel_size: int, gate_count: int) -> Schedule:
        """Projects step by step where that is faster. `kernel_size` counts all kernels."""
        if self.tiers:
            # Wide layers gain more from a tier for each step than from projecting a chunk at once.
            wide = kernel_size >= _CPU_STEPWISE_KERNEL and len(self.tiers) > 1
            stepwise = wide and _can_project_by_step(self.batch, kernel_size)
        else:
            # A narrow gain: for other sizes, cells, CPUs and releases it loses or is not measured.
            fits = self.batch in _STEPWISE_LSTM_ROWS and kernel_size in _STEPWISE_LSTM_KERNELS
            stepwise = fits and gate_count == 4 and self.unroll == 1 and self._favours_steps
        return dataclasses.replace(self, chunk_size=1) if stepwise else self

    def joins_inputs(self, rows: int, kernel_size: int) -> bool:
        """Whether inference computes `[x, h] @ [W; U]` at each step, and no projection before."""
        return _can_project_by_step(rows, kernel_size) and self._rearranges_products

    @property
    def _rearranges_products(self) -> bool:
        """Both ways gain with AVX2, lose with AVX-512, and are not measured on other CPUs."""
        return self.on_cpu and _widest_x86_vectors() == 256

    @property
    def _favours_steps(self) -> bool:
        return self.on_cpu and _widest_x86_vectors() == 512 and jax.__version_info__ >= (0, 12)

    def as_written(self, array: Array) -> Array:
        """On a CPU, keeps XLA from folding a transpose back into a product."""
        return lax.optimization_barrier(array) if self.on_cpu else array

    def over_steps(
        self,
        chunk: Chunk,
        visit: Callable[[Array, PyTree], PyTree],
        state: PyTree,
        *,
        descending: bool,
    ) -> PyTree:
        """Folds `visit(offset in the window, state)` over the steps of a chunk."""

        def body(turn: Array, state: PyTree) -> PyTree:
            return visit(chunk.size - 1 + chunk.overlap - turn if descending else turn, state)

        unroll = None if self.overlaps else self.unroll
        return lax.fori_loop(chunk.overlap, chunk.size, body, state, unroll=unroll)

    def over_chunks(
        self,
        visit: Callable[[Chunk, PyTree, PyTree], tuple[PyTree, PyTree]],
        by_row: PyTree,
        shared: PyTree,
        mask: Array | None,
        *,
        descending: bool,
    ) -> tuple[PyTree, PyTree]:
        """Folds `visit(chunk, by_row, shared)` over the chunks, with `by_row` cut to the tier."""
        count = self.chunk_count

        def body(rows: int, turn: int | Array, state: PyTree) -> PyTree:
            first = (count - 1 - turn if descending else turn) * self.chunk_size
            start = jnp.minimum(first, self.steps - self.chunk_size) if self.overlaps else first
            overlap = first - start if self.overlaps else 0
            return visit(Chunk(start, self.chunk_size, overlap, rows), *state)

        if not self.tiers:
            if count == 1:
                return body(self.batch, 0, (by_row, shared))
            return lax.fori_loop(0, count, lambda *a: body(self.batch, *a), (by_row, shared))

        assert mask is not None
        needed = self._rows_needed(mask, descending)

        def run_tier(smaller: int, rows: int, state: PyTree) -> PyTree:
            def fits(state: PyTree) -> Array:
                return (smaller < needed[state[0]]) & (needed[state[0]] <= rows)

            def advance(state: PyTree) -> PyTree:
                return state[0] + 1, *body(rows, state[0], state[1:])

            turn, by_row, shared = state
            top = jax.tree.map(lambda leaf: leaf[:rows], by_row)
            turn, top, shared = lax.while_loop(fits, advance, (turn, top, shared))
            return turn, jax.tree.map(lambda a, b: put(a, b, 0), by_row, top), shared

        def run_tiers(state: PyTree) -> PyTree:
            pairs = list(zip((0, *self.tiers), self.tiers, strict=False))
            # Rows end as time goes on, so in this order one round serves a batch with lengths.
            for smaller, rows in pairs if descending else reversed(pairs):
                state = run_tier(smaller, rows, state)
            turn, *rest = state
            return lax.while_loop(lambda t: needed[t] == 0, lambda t: t + 1, turn), *rest

        first_turn = jnp.zeros_like(needed, shape=())
        return lax.while_loop(lambda s: s[0] < count, run_tiers, (first_turn, by_row, shared))[1:]

    def _rows_needed(self, mask: Array, descending: bool) -> Array:
        """For each turn, how many leading rows hold all its valid steps; then -1 as an end mark."""
        by_step = jnp.where(mask, jnp.arange(1, self.batch + 1, dtype=jnp.int32)[:, None], 0).max(0)
        by_chunk = jnp.pad(by_step, (0, -self.steps % self.chunk_size))
        needed = by_chunk.reshape(self.chunk_count, self.chunk_size).max(1)
        return jnp.pad(needed[::-1] if descending else needed, (0, 1), constant_values=-1)


def _can_project_by_step(rows: int, kernel_size: int) -> bool:
    """Whether the kernels stay in a CPU's cache, and enough rows pay for reading them."""
    return rows >= _CPU_STEPWISE_ROWS and kernel_size <= _CPU_CACHED_KERNEL


@functools.cache
def _widest_x86_vectors() -> int | None:
    """In bits: 512 for AVX-512 and 256 for AVX2."""
    listed = np.show_config(mode="dicts").get("SIMD Extensions", {})
    found = {*listed.get("baseline", ()), *listed.get("found", ())}
    # NumPy names levels of x86 from 2.4 on, and single extensions before.
    if found & {"X86_V4", "AVX512F"}:
        return 512
    return 256 if found & {"X86_V3", "AVX2"} else None


def _size_near(wanted: float, steps: int) -> int:
    """A chunk size close to `wanted` whose last window repeats few steps."""

    def cost(size: int) -> float:
        return (-steps % size) / steps + 0.05 * abs(math.log(size / wanted))

    return min(range(1, min(steps, math.ceil(2 * wanted)) + 1), key=cost)
