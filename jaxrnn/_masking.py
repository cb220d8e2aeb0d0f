"""Which steps of which rows count, and how the others are kept from doing harm.

Arrays here are batch-major: masks are `[*batch, time]` and leaves `[*batch, time, ...]`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._meshes import on_mesh_of
from jaxrnn._types import Array, Engine, PyTree, Shape, is_inexact, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Run:
    """How one sequence is run.

    Attributes:
        batch_ndim: The number of batch axes, which is also the index of the time axis.
        mask: True at the steps that count; None if all do.
        restarts: True at the valid steps that start from `fresh_carry`, in the order of reading.
        fresh_carry: The cell's own initial carry, where there are restarts.
        reverse: Read last to first. Outputs still sit at their inputs' positions.
        time_major: The caller's arrays have time first. Only speed depends on it.
    """

    batch_ndim: int = static()
    mask: Array | None = None
    restarts: Array | None = None
    fresh_carry: PyTree = None
    reverse: bool = static(False)
    unroll: int | None = static(None)
    engine: Engine = static("auto")
    time_major: bool = static(False)


def has_batch_axes(leaf: Array, batch_shape: Shape) -> bool:
    return jnp.shape(leaf)[: len(batch_shape)] == tuple(batch_shape)


def where(flags: Array, chosen: Array, otherwise: Array | int) -> Array:
    """`jnp.where`, also for operands of one shape that an Explicit mesh lays out differently."""
    operands: list[Any] = [flags, chosen, otherwise]
    if any(jax.typeof(a).sharding.mesh.explicit_axes for a in operands):
        with on_mesh_of(operands):
            model = functools.reduce(operator.or_, (jnp.zeros_like(a, bool) for a in operands))
        sharding = jax.typeof(model).sharding
        operands = [
            jax.sharding.reshard(a, sharding) if jnp.shape(a) == model.shape else a
            for a in operands
        ]
    return jnp.where(operands[0], operands[1], operands[2])


# Checkpointed, so that a gradient keeps the flags as given, and no broadcast for each leaf.
@functools.partial(jax.jit, inline=True)
@functools.partial(jax.checkpoint, prevent_cse=False)
def _broadcasting_where(flags: Array, chosen: Array, otherwise: Array) -> Array:
    if not has_batch_axes(chosen, flags.shape):
        return where(flags.any(), chosen, otherwise)
    return where(jnp.expand_dims(flags, range(flags.ndim, jnp.ndim(chosen))), chosen, otherwise)


def select(flags: Array | None, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`chosen` where `flags` holds, or everywhere if it is None."""
    if flags is None:
        return chosen

    def pick(a: Array, b: Array) -> Array:
        return (where if jnp.shape(flags) == jnp.shape(a) else _broadcasting_where)(flags, a, b)

    return jax.tree.map(pick, chosen, otherwise)


def zero_skipped(flags: Array | None, tree: PyTree) -> PyTree:
    """Selects, because multiplying by zero would keep a NaN."""
    return tree if flags is None else select(flags, tree, jax.tree.map(jnp.zeros_like, tree))


def place_like_batch(tree: PyTree, inputs: PyTree, batch_shape: Shape) -> PyTree:
    """Gives `tree` the sharding of the inputs' batch, where types record it."""
    leaf = jax.tree.leaves(inputs)[0]
    if jax.typeof(leaf).sharding.mesh.empty:
        return tree
    nowhere = jnp.zeros_like(leaf, bool).any(tuple(range(len(batch_shape), leaf.ndim)))

    def place(part: Array) -> Array:
        if not has_batch_axes(part, batch_shape):
            return part
        return select(nowhere, jnp.zeros_like(part), part)

    return jax.tree.map(place, tree)


def first_valid(mask: Array, tree: PyTree, *, reverse: bool = False) -> PyTree:
    """Each row's value at the first valid step that is read; anything for a row without one."""
    time_axis, last = mask.ndim - 1, mask.shape[-1] - 1
    positions = lax.broadcasted_iota(jnp.int32, mask.shape, time_axis)
    if reverse:
        index = where(mask, positions, 0).max(-1, keepdims=True)
    else:
        index = where(mask, positions, last).min(-1, keepdims=True)
    return jax.tree.map(lambda leaf: take_steps(leaf, index).squeeze(time_axis), tree)


def stand_ins(live: Array, tree: PyTree) -> PyTree:
    """Values on which a skipped row can be computed without a NaN that would reach gradients.

    A live row keeps its own. The others borrow the first live row's, by a sum rather than an
    index so that a sharded batch is not gathered. If no row is live they get ones.
    """
    ranks = jnp.arange(live.size, dtype=jnp.int32).reshape(live.shape)
    donor = where(live, ranks, live.size).min(initial=2**31 - 1)

    def borrow(leaf: Array) -> Array:
        dtype = jax.typeof(leaf).dtype
        if not has_batch_axes(leaf, live.shape) or jnp.issubdtype(dtype, jax.dtypes.extended):
            return leaf
        lent = zero_skipped(ranks == donor, leaf).sum(tuple(range(live.ndim)), keepdims=True)
        return select(live, leaf, jnp.where(donor < live.size, lent, 1).astype(dtype))

    return lax.stop_gradient(jax.tree.map(borrow, tree))


def inert_if_unused(mask: Array | None, tree: PyTree) -> PyTree:
    """Cuts the gradient of `tree` if no step is valid, as then no stand-in is sure to be safe."""
    if mask is None:
        return tree
    used = mask.any()
    return jax.tree.map(
        lambda a: (
            select(used, a, lax.stop_gradient(a))
            if isinstance(a, jax.core.Tracer) and is_inexact(a)
            else a
        ),
        tree,
    )


def spare_step(mask: Array, tree: PyTree, *, reverse: bool = False) -> PyTree:
    """The stand-ins for the skipped steps of a sequence."""
    return stand_ins(mask.any(-1), first_valid(mask, tree, reverse=reverse))


def fill_skipped(mask: Array | None, tree: PyTree) -> PyTree:
    """Replaces the skipped steps of a sequence by stand-ins."""
    if mask is None:
        return tree
    spare = spare_step(mask, tree)
    return select(mask, tree, jax.tree.map(lambda a: jnp.expand_dims(a, mask.ndim - 1), spare))


def take_steps(leaf: Array, index: Array) -> Array:
    """`leaf[*batch, index[*batch, i]]` for each i."""

    def take(row: Array, positions: Array) -> Array:
        return row.at[positions].get(mode="promise_in_bounds", unique_indices=True)

    for _ in range(index.ndim - 1):
        take = jax.vmap(take)
    batch_shape = index.shape[:-1]
    return take(
        place_like_batch(leaf, index, batch_shape), place_like_batch(index, leaf, batch_shape)
    )


def one_skipped_step(inputs: PyTree, batch_shape: Shape) -> tuple[PyTree, Array]:
    """Inputs and a mask to run in place of no steps, so that the outputs get their types."""
    time_axis = len(batch_shape)

    def blank(leaf: Array) -> Array:
        return jnp.zeros_like(leaf, shape=(*batch_shape, 1, *leaf.shape[time_axis + 1 :]))

    blanks = place_like_batch(jax.tree.map(blank, inputs), inputs, batch_shape)
    return blanks, jnp.zeros((*batch_shape, 1), bool)


def restarts_of(resets: Array, mask: Array | None, *, reverse: bool) -> Array:
    """The valid steps whose segment differs from that of the valid step read before them.

    So a reset on a skipped step takes effect at the next valid one, and in reverse a segment
    starts at its last valid step.
    """
    time_axis = resets.ndim - 1
    segments = lax.cumsum(resets.astype(jnp.int32), time_axis)
    valid = jnp.ones_like(resets) if mask is None else mask
    if reverse:
        last = where(valid, segments, 0).max(time_axis, keepdims=True)
        segments, valid = jnp.flip(last - segments, time_axis), jnp.flip(valid, time_axis)
    reached = lax.cummax(where(valid, segments, 0), time_axis)
    restarts = jnp.diff(reached, axis=time_axis, prepend=jnp.zeros_like(reached[..., :1])) > 0
    return jnp.flip(restarts, time_axis) if reverse else restarts


def to_reverse_order(mask: Array | None, tree: PyTree, time_axis: int) -> PyTree:
    """Puts each row's valid steps first, last to first, and the skipped ones after them."""
    if mask is None:
        return jax.tree.map(lambda leaf: jnp.flip(leaf, time_axis), tree)
    positions = lax.broadcasted_iota(jnp.int32, mask.shape, time_axis)
    order = jnp.argsort(where(mask, -positions, positions + 1), time_axis)
    return jax.tree.map(lambda leaf: take_steps(leaf, order), tree)
