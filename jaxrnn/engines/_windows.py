"""Reads and writes chunks of batch-major sequences, and steps of time-major buffers."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array, PyTree, Shape

Index = int | Array


class Chunk(NamedTuple):
    """A window of `size` steps from `start`, for the first `rows` rows of a `RowOrder`.

    All windows have one size, so the last one overlaps its neighbour by `overlap` steps, which
    it does not run.
    """

    start: Index
    size: int
    overlap: Index
    rows: int


class RowOrder(NamedTuple):
    """The order in which the passes hold the rows; by default the given one.

    With `time_major`, unsorted sequences are held as the caller has them, so no copy is made.
    """

    rows: Array | None = None
    time_major: bool = False

    @classmethod
    def by_length(cls, mask: Array) -> RowOrder:
        return cls(jnp.argsort(-mask.sum(1, dtype=jnp.int32)).astype(jnp.int32))

    def sort(self, tree: PyTree) -> PyTree:
        if self.rows is None:
            return tree
        return jax.tree.map(lambda leaf: leaf.at[self.rows].get(mode="promise_in_bounds"), tree)

    def swap(self, tree: PyTree) -> PyTree:
        """Batch-major sequences as `window` and `add_window` take them, and back."""
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree) if self.time_major else tree

    def restore(self, tree: PyTree) -> PyTree:
        return tree if self.rows is None else RowOrder(jnp.argsort(self.rows)).sort(tree)


def window(sequence: Array, chunk: Chunk, order: RowOrder) -> Array:
    """The chunk's part of a sequence, as `[steps, rows, ...]`."""
    if order.time_major:
        return get(sequence, (chunk.start, 0), (chunk.size, chunk.rows))
    if order.rows is None:
        return get(sequence, (0, chunk.start), (chunk.rows, chunk.size)).swapaxes(0, 1)
    one_row = jax.vmap(lambda row: get(sequence, (row, chunk.start), (1, chunk.size))[0], 0, 1)
    return one_row(order.rows[: chunk.rows])


def add_window(sequence: Array, values: Array, chunk: Chunk, order: RowOrder) -> Array:
    """The reverse of `window`, into zeros. It adds, so that overlapping steps survive."""
    values = values if order.time_major else values.swapaxes(0, 1)
    if order.rows is None:
        corner = (chunk.start, 0) if order.time_major else (0, chunk.start)
        if not isinstance(chunk.overlap, int):
            values += get(sequence, corner, values.shape)
        return put(sequence, values, *corner)
    rows = order.rows[: chunk.rows]
    corners = jnp.stack([rows, jnp.full_like(rows, chunk.start)], 1)
    axes = lax.ScatterDimensionNumbers((1, 2), (0,), (0, 1))
    return lax.scatter_add(
        sequence, corners, values, axes, unique_indices=True, mode="promise_in_bounds"
    )


def blocks_at(buffer: Array, time: Index, rows: int, count: int) -> tuple[Array, ...]:
    """One step of a time-major buffer as `count` blocks.

    Each has its own slice: XLA on a CPU runs several slices of one dynamic slice 4 times slower.
    """
    width = buffer.shape[-1] // count
    return tuple(get(buffer, (time, 0, k * width), (1, rows, width))[0] for k in range(count))


def store(buffers: PyTree, values: PyTree, time: Index) -> PyTree:
    """Writes one step of time-major buffers."""
    return jax.tree.map(lambda buffer, value: put(buffer, value[None], time), buffers, values)


def get(array: Array, starts: tuple[Index, ...], sizes: Shape) -> Array:
    """A dynamic slice of the leading axes."""
    sizes = (*sizes, *array.shape[len(sizes) :])
    return lax.dynamic_slice(array, _corner(array, starts), sizes, allow_negative_indices=False)


def put(array: Array, value: Array, *starts: Index) -> Array:
    corner = _corner(array, starts)
    return lax.dynamic_update_slice(array, value, corner, allow_negative_indices=False)


def _corner(array: Array, starts: tuple[Index, ...]) -> list[Array]:
    starts = (*starts, *[0] * (array.ndim - len(starts)))
    return [lax.convert_element_type(start, jnp.int32) for start in starts]
