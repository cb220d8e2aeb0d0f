"""Fits a built-in cell's call to an engine's two passes, on any mesh and under vmap."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxrnn._masking import Run
from jaxrnn._meshes import varying_axes
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._program import Program, Target
from jaxrnn.engines._recurrence import Recurrence, Rows, State, Weights
from jaxrnn.engines._reference import masked_scan

Operands = tuple[Weights, Rows]


class TwoPasses(Protocol):
    def forward(self, save: bool) -> tuple[tuple[State, Array], PyTree]:
        """`((final state, outputs), saved)`."""

    def backward(
        self, saved: PyTree, d_state: State, d_outputs: Array
    ) -> tuple[Weights, State, Array]:
        """The cotangents of the weights, the initial state and the inputs."""


class TwoPassEngine(NamedTuple):
    """
    Attributes:
        plan: Looks once at operands with one batch axis, so that both passes decide alike, and
            returns what makes the passes for them.
        by_shard: Run them on each device's rows, rather than let the compiler divide them.
    """

    recurrence: Recurrence
    reverse: bool
    plan: Callable[[Weights, Rows], Callable[[Target, Weights, Rows], TwoPasses]]
    by_shard: bool = False

    def run(self, weights: Weights, rows: Rows, batch_ndim: int) -> tuple[State, Array]:
        """`(final state, outputs)`. Restarts are from zeros, as for every built-in cell."""
        sharding = jax.typeof(rows.inputs).sharding
        run = functools.partial(self._run_flat, batch_ndim, self._dividing_axes(rows, batch_ndim))
        if not (explicit := sharding.mesh.explicit_axes):
            return run(weights, rows)
        # The compiler lays out the passes' many buffers; the results follow the inputs' batch.
        layout = sharding.update(spec=PartitionSpec(*sharding.spec[:batch_ndim]))
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(run, axes=explicit, out_sharding=layout)(weights, rows)

    def _dividing_axes(self, rows: Rows, batch_ndim: int) -> tuple[str, ...] | None:
        """The mesh axes over which to divide the rows; None if there is nothing to do.

        Types do not show how Auto axes are used, so the rows are divided over all that fit.
        """
        sharding = jax.typeof(rows.inputs).sharding
        mesh, count = sharding.mesh, math.prod(rows.inputs.shape[:batch_ndim])
        if not self.by_shard or mesh.empty or mesh.are_all_axes_manual:
            return None
        axes: tuple[str, ...] = ()
        for axis in (*jax.tree.leaves(tuple(sharding.spec[:batch_ndim])), *mesh.auto_axes):
            if count % mesh.shape[axis] == 0:
                axes, count = (*axes, axis), count // mesh.shape[axis]
        return axes

    def _run_flat(
        self, batch_ndim: int, axes: tuple[str, ...] | None, weights: Weights, rows: Rows
    ) -> tuple[State, Array]:
        batch_shape = rows.inputs.shape[:batch_ndim]
        count = math.prod(batch_shape)
        rows = jax.tree.map(lambda a: a.reshape(count, *a.shape[batch_ndim:]), rows)
        run = self._run_program if rows.inputs.size else self._plain
        if axes is not None:
            mesh, by_row = jax.typeof(rows.inputs).sharding.mesh, PartitionSpec(axes or None)
            specs, names = ((PartitionSpec(), by_row),), set(mesh.auto_axes)
            run = jax.shard_map(run, mesh=mesh, axis_names=names, in_specs=specs, out_specs=by_row)
        return jax.tree.map(lambda a: a.reshape(*batch_shape, *a.shape[1:]), run((weights, rows)))

    def _run_program(self, operands: Operands) -> tuple[State, Array]:
        operands = _vary_alike(operands)
        passes = self.plan(*operands)

        def forward(target: Target, operands: Operands, save: bool) -> PyTree:
            return passes(target, *operands).forward(save)

        def backward(target: Target, operands: Operands, saved: PyTree, given: PyTree) -> PyTree:
            d_weights, d_state, d_inputs = passes(target, *operands).backward(saved, *given)
            return d_weights, Rows(d_state, d_inputs, None, None, None)

        return Program(self._plain, forward, backward, self._fold)(operands)

    def _plain(self, operands: Operands) -> tuple[State, Array]:
        recurrence, (weights, (state, inputs, scale, mask, restarts)) = self.recurrence, operands

        def step(_: None, state: State, inputs: Array, time: Array) -> tuple[State, Array]:
            now = None if scale is None else scale[:, time % scale.shape[1]]
            state = recurrence.step(weights, state, inputs, now)
            return state, state[-1].astype(recurrence.dtype)

        zeros = jax.tree.map(jnp.zeros_like, state)
        run = Run(1, mask, restarts, zeros, self.reverse, engine="reference")
        return masked_scan(step, None, state, inputs, run)

    def _fold(self, operands: Operands, mapped: Operands) -> PyTree:
        """Mapping over data alone is running a larger batch."""
        if any(jax.tree.leaves(mapped[0])):
            return None
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped[1])
        rows = jax.vmap(lambda same: same, (axes,))(operands[1])
        return self._run_flat(2, None, operands[0], rows)


def _vary_alike(tree: PyTree) -> PyTree:
    """Under `shard_map`, makes all leaves vary over the same axes, so JAX sums the gradients."""
    axes = set().union(*map(varying_axes, jax.tree.leaves(tree)))

    def vary(leaf: Array) -> Array:
        missing = tuple(axes.difference(varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree)
