"""Runs a cell row by row when its carry has leaves without batch axes, such as a step counter.

Rows with different masks need such a leaf to differ too, and the cell cannot know that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrnn._context import Context, folded
from jaxrnn._masking import Run, has_batch_axes
from jaxrnn._types import Array, PyTree, Shape

BoundAdvance = Callable[[PyTree, PyTree, Context, Run], tuple[PyTree, PyTree]]


def needs_own_rows(carry: PyTree, own: PyTree, run: Run, batch_shape: Shape) -> bool:
    rows_differ = run.mask is not None or run.restarts is not None
    return any(
        not has_batch_axes(model, batch_shape) and (rows_differ or jnp.ndim(leaf) > jnp.ndim(model))
        for leaf, model in zip(jax.tree.leaves(carry), jax.tree.leaves(own), strict=True)
    )


def spread_over_rows(carry: PyTree, own: PyTree, batch_shape: Shape) -> PyTree:
    """Gives each row its own copy of the leaves that have no batch axes."""

    def spread(leaf: Array, model: Array) -> Array:
        if has_batch_axes(model, batch_shape):
            return leaf
        return jnp.broadcast_to(leaf, (*batch_shape, *jnp.shape(model)))

    leaves, structure = jax.tree.flatten(carry)
    return structure.unflatten(map(spread, leaves, jax.tree.leaves(own)))


def row_by_row(advance: BoundAdvance, own: PyTree, batch_shape: Shape) -> BoundAdvance:
    """`advance` on batches of one row. It takes and returns a carry spread over the rows."""
    rows, ones = math.prod(batch_shape), (1,) * len(batch_shape)
    batched = [has_batch_axes(model, batch_shape) for model in jax.tree.leaves(own)]

    def split(leaf: Array) -> Array:
        if not has_batch_axes(leaf, batch_shape):
            return jnp.broadcast_to(leaf, (rows, *jnp.shape(leaf)))
        return leaf.reshape(rows, *ones, *leaf.shape[len(ones) :])

    def split_carry(leaf: Array, is_batched: bool) -> Array:
        return split(leaf) if is_batched else leaf.reshape(rows, *leaf.shape[len(ones) :])

    def join(leaf: Array, is_batched: bool = True) -> Array:
        return leaf.reshape(*batch_shape, *leaf.shape[1 + len(ones) * is_batched :])

    def run_rows(carry: PyTree, inputs: PyTree, context: Context, run: Run) -> PyTree:
        leaves, structure = jax.tree.flatten(carry)

        def run_row(
            row: Array, leaves: PyTree, inputs: PyTree, constants: PyTree, run: Run
        ) -> PyTree:
            key = folded(context.key, row)
            own_context = dataclasses.replace(context, constants=constants, key=key)
            carry, outputs = advance(structure.unflatten(leaves), inputs, own_context, run)
            return jax.tree.leaves(carry), outputs

        leaves, outputs = jax.vmap(run_row)(
            jnp.arange(rows),
            list(map(split_carry, leaves, batched)),
            *jax.tree.map(split, (inputs, context.constants, run)),
        )
        return structure.unflatten(map(join, leaves, batched)), jax.tree.map(join, outputs)

    return run_rows
