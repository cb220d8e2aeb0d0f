"""The tuned scan engine: fits a built-in cell's call to the passes, on any mesh and under vmap."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxrnn._masking import Run
from jaxrnn._types import Array, PyTree, varying_axes
from jaxrnn.engines._passes import Passes, Rows
from jaxrnn.engines._program import Program, Target
from jaxrnn.engines._recurrence import Recurrence, State, Weights
from jaxrnn.engines._reference import masked_scan
from jaxrnn.engines._schedule import Schedule
from jaxrnn.engines._windows import RowOrder

# Tiers take several times longer to compile, which smaller jobs would never earn back.
_SMALLEST_SORTED_BATCH = 8
_FEWEST_SORTED_MULTIPLICATIONS = 50_000_000


def tuned_scan(
    recurrence: Recurrence,
    weights: Weights,
    state: State,
    inputs: Array,
    scale: Array | None,
    run: Run,
) -> tuple[State, Array]:
    """`(final state, outputs)`. Restarts are from zeros, every built-in cell's initial carry."""
    rows = Rows(state, inputs.astype(recurrence.dtype), scale, run.mask, run.restarts)
    scan = functools.partial(_scan, recurrence, run.reverse, run.unroll, run.batch_ndim)
    sharding = jax.typeof(inputs).sharding
    if not sharding.mesh.explicit_axes:
        return scan(weights, rows)
    # The compiler lays out the passes' many buffers; the results follow the inputs' batch.
    layout = sharding.update(spec=PartitionSpec(*sharding.spec[: run.batch_ndim]))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(scan, axes=sharding.mesh.explicit_axes, out_sharding=layout)(
            weights, rows
        )


def _scan(
    recurrence: Recurrence,
    reverse: bool,
    unroll: int | None,
    batch_ndim: int,
    weights: Weights,
    rows: Rows,
) -> tuple[State, Array]:
    batch_shape = rows.inputs.shape[:batch_ndim]
    rows = jax.tree.map(lambda a: a.reshape(math.prod(batch_shape), *a.shape[batch_ndim:]), rows)
    operands = _vary_alike((weights, rows))
    ragged = rows.mask is not None and _sorting_pays(weights, rows.inputs)

    def plain(operands: tuple[Weights, Rows]) -> tuple[State, Array]:
        weights, (state, inputs, scale, mask, restarts) = operands

        def step(_: None, state: State, inputs: Array, time: Array) -> tuple[State, Array]:
            now = None if scale is None else scale[:, time % scale.shape[1]]
            state = recurrence.step(weights, state, inputs, now)
            return state, state[-1].astype(recurrence.dtype)

        zeros = jax.tree.map(jnp.zeros_like, state)
        return masked_scan(step, None, state, inputs, Run(1, mask, restarts, zeros, reverse))

    def passes(target: Target, operands: tuple[Weights, Rows]) -> Passes:
        weights, rows = operands
        schedule = Schedule.choose(
            target,
            *rows.inputs.shape[:2],
            masked=rows.mask is not None,
            rows_sorted=ragged,
            unroll=unroll,
        )
        order = RowOrder.by_length(rows.mask) if ragged and rows.mask is not None else RowOrder()
        return Passes(recurrence, schedule, weights, rows, reverse, order)

    def forward(target: Target, operands: tuple[Weights, Rows], save: bool) -> PyTree:
        return passes(target, operands).forward(save)

    def backward(target: Target, operands: PyTree, saved: PyTree, cotangents: PyTree) -> PyTree:
        d_weights, d_state, d_inputs = passes(target, operands).backward(saved, *cotangents)
        return d_weights, Rows(d_state, d_inputs, None, None, None)

    def fold(operands: tuple[Weights, Rows], mapped: tuple[Weights, Rows]) -> PyTree:
        """Mapping over data alone is running a larger batch."""
        if any(jax.tree.leaves(mapped[0])):
            return None
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped[1])
        rows = jax.vmap(lambda same: same, (axes,))(operands[1])
        return _scan(recurrence, reverse, unroll, 2, operands[0], rows)

    program = Program(plain, forward, backward, fold) if rows.inputs.size else plain
    return jax.tree.map(lambda a: a.reshape(*batch_shape, *a.shape[1:]), program(operands))


def _sorting_pays(weights: Weights, inputs: Array) -> bool:
    """Never where the batch might be sharded, since rows would travel between devices.

    `jax.jit(in_shardings=...)` leaves no mark on the types, hence the count of devices. Only the
    speed depends on this answer.
    """
    mesh = jax.typeof(inputs).sharding.mesh
    local = jax.device_count() == 1 if mesh.empty else mesh.are_all_axes_manual or mesh.size == 1
    batch, steps, _ = inputs.shape
    work = batch * steps * sum(leaf.size for leaf in jax.tree.leaves(weights))
    large = batch >= _SMALLEST_SORTED_BATCH and work >= _FEWEST_SORTED_MULTIPLICATIONS
    return large and local and jax.default_backend() == "cpu"


def _vary_alike(tree: PyTree) -> PyTree:
    """Under `shard_map`, makes all leaves vary over the same axes, so JAX sums the gradients."""
    axes = set().union(*map(varying_axes, jax.tree.leaves(tree)))

    def vary(leaf: Array) -> Array:
        missing = tuple(axes.difference(varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree)
