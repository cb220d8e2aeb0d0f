"""The tuned scan engine: chooses the schedule and the order of rows for its passes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax

from jaxrnn._masking import Run
from jaxrnn._meshes import shards_must_agree
from jaxrnn._types import Array
from jaxrnn.engines._fitting import TwoPassEngine
from jaxrnn.engines._passes import Passes
from jaxrnn.engines._program import Target
from jaxrnn.engines._recurrence import Recurrence, Rows, Weights
from jaxrnn.engines._schedule import Schedule
from jaxrnn.engines._windows import RowOrder

# Tiers take several times longer to compile, which smaller jobs would never earn back.
_SMALLEST_SORTED_BATCH = 8
_FEWEST_SORTED_MULTIPLICATIONS = 50_000_000


def scan_engine(recurrence: Recurrence, run: Run) -> TwoPassEngine:
    # Only the options: the passes may not close over the arrays of `run`.
    reverse, unroll, time_major = run.reverse, run.unroll, run.time_major

    def passes(ragged: bool, target: Target, weights: Weights, rows: Rows) -> Passes:
        schedule = Schedule.choose(
            target,
            *rows.inputs.shape[:2],
            units=rows.state[0].shape[-1],
            skips=rows.mask is not None and not shards_must_agree(rows.inputs),
            rows_sorted=ragged,
            unroll=unroll,
        )
        if ragged and rows.mask is not None:
            order = RowOrder.by_length(rows.mask)
        else:
            order = RowOrder(time_major=time_major)
        return Passes(recurrence, schedule, weights, rows, reverse, order)

    def plan(weights: Weights, rows: Rows) -> Callable[[Target, Weights, Rows], Passes]:
        ragged = rows.mask is not None and _sorting_pays(weights, rows.inputs)
        return functools.partial(passes, ragged)

    return TwoPassEngine(recurrence, reverse, plan)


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
