"""Runs the two directions of a bidirectional layer as one mapped computation.

A fused kernel occupies only a few of a GPU's processors, so a second one is nearly free when both
are launched together.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._context import Context, folded
from jaxrnn._masking import Run, restarts_of
from jaxrnn._stateful import Snapshot
from jaxrnn._types import PyTree
from jaxrnn.cells._base import Cell
from jaxrnn.cells._foreign import adapt


class BothWays(Cell):
    """Two cells that are `alike`. Carry and outputs are pairs, in the order of the inputs."""

    def __init__(self, forward: Any, backward: Any) -> None:
        self.cells = nnx.List([forward, backward])

    @property
    def num_feature_axes(self) -> Any:
        return self.cells[0].num_feature_axes

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        return tuple(
            adapt(cell).start(inputs, dataclasses.replace(context, key=folded(context.key, index)))
            for index, cell in enumerate(self.cells)
        )

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        def flipped(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.flip(leaf, run.batch_ndim), tree)

        def advance(snapshot: Snapshot, carry: PyTree, own: PyTree, sequences: PyTree) -> PyTree:
            (key, step, fresh), (inputs, mask, restarts) = own, sequences
            here = dataclasses.replace(context, key=key, step=step)
            part = dataclasses.replace(run, mask=mask, restarts=restarts, fresh_carry=fresh)
            return snapshot.call(lambda c: adapt(c).advance_sequence(carry, inputs, here, part))[0]

        back = None if run.restarts is None else restarts_of(run.restarts, run.mask, reverse=True)
        # Positions are flipped with the inputs, so each step keeps its dropout masks.
        steps, fresh = (context.step, jnp.flip(context.step)), run.fresh_carry or (None, None)
        sequences = (inputs, run.mask, run.restarts), flipped((inputs, run.mask, back))
        directions = [
            (
                Snapshot.of(cell),
                carry[i],
                (folded(context.key, i), steps[i], fresh[i]),
                sequences[i],
            )
            for i, cell in enumerate(self.cells)
        ]
        results = jax.vmap(advance)(*jax.tree.map(lambda *pair: jnp.stack(pair), *directions))
        forward, backward = (jax.tree.map(lambda a, i=i: a[i], results) for i in range(2))
        return (forward[0], backward[0]), (forward[1], flipped(backward[1]))


def alike(cells: list[Any], carries: list[PyTree]) -> bool:
    """Whether two cells, with their carries, differ only in the values of their parameters."""
    if not all(adapt(c).compilable and not nnx.state(c, nnx.Not(nnx.Param)) for c in cells):
        return False
    first, second = (
        jax.tree.flatten(jax.tree.map(jax.typeof, (Snapshot.of(cell), carry)))
        for cell, carry in zip(cells, carries, strict=True)
    )
    return first == second
