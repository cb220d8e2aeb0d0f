"""The plain `lax.scan` over one step: the definition that faster engines are tested against."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._loop_types import in_container_of, loop_state, widen
from jaxrnn._masking import (
    Run,
    first_valid,
    has_batch_axes,
    inert_if_unused,
    select,
    spare_step,
    stand_ins,
    zero_skipped,
)
from jaxrnn._stateful import Snapshot
from jaxrnn._types import Array, PyTree, is_static
from jaxrnn.engines._deferred import deferring
from jaxrnn.engines._trimmed import trimmed_scan

Step = Callable[[Any, PyTree, PyTree, Array], tuple[PyTree, PyTree]]


def masked_scan(
    step: Step,
    module: Any,
    carry: PyTree,
    inputs: PyTree,
    run: Run,
    positions: Array | None = None,
) -> tuple[PyTree, PyTree]:
    """Runs `step(module, carry, inputs_t, position) -> (carry, outputs_t)` over time.

    `module`, which may be None, has the state that it changes threaded through the loop.
    """
    time_axis = run.batch_ndim
    original = Snapshot.of(module)
    snapshot = inert_if_unused(run.mask, original)
    spare_inputs = None if run.mask is None else spare_step(run.mask, inputs, reverse=run.reverse)
    by_time = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf, time_axis, 0), (inputs, run.mask, run.restarts)
    )
    if positions is None:
        positions = lax.iota(jnp.int32, jax.tree.leaves(by_time)[0].shape[0])

    batch_shape = jax.tree.leaves(inputs)[0].shape[:time_axis]

    def for_each_row(leaf: Array) -> Array:
        shared = not has_batch_axes(leaf, batch_shape)
        return jnp.broadcast_to(leaf, (*batch_shape, *jnp.shape(leaf))) if shared else leaf

    def call(state: PyTree, *rest: PyTree) -> tuple[PyTree, PyTree]:
        carry, changes = state
        (new, outputs), changes = snapshot.call(lambda own: step(own, carry, *rest), changes)
        return (in_container_of(carry, new), changes), jax.tree.map(for_each_row, outputs)

    first = jax.tree.map(lambda leaf: leaf[0], (by_time[0], positions))
    carry, changes = loop_state(lambda state: call(state, *first)[0], carry, snapshot)
    fresh = None if run.restarts is None else widen(in_container_of(carry, run.fresh_carry), carry)
    spare = None if run.mask is None else _spare_carry(carry, fresh, run)

    def body(state: PyTree, now: PyTree) -> PyTree:
        (carry, changes), ((inputs, live, restart), position) = state, now
        start = carry if restart is None else select(restart, fresh, carry)
        start, inputs = select(live, (start, inputs), (spare, spare_inputs))
        (new, changes), outputs = call((start, changes), inputs, position)
        new = widen(new, carry)
        kept = select(live, new, carry)
        # Most cells output a leaf of their carry. With one reader, XLA fuses all that makes it.
        same = dict(zip(map(id, jax.tree.leaves(new)), jax.tree.leaves(kept), strict=True))
        outputs = jax.tree.map(lambda leaf: same.get(id(leaf), leaf), outputs)
        return (kept, changes), zero_skipped(live, outputs)

    scan = functools.partial(lax.scan, unroll=run.unroll or 1)
    if is_static(*batch_shape, *positions.shape) and not _runs_as_written(run):
        if run.mask is not None and not changes:
            scan = functools.partial(trimmed_scan, needed=run.mask.any(tuple(range(time_axis))))
        scan = functools.partial(deferring, scan)
    (carry, changes), outputs = scan(
        body, (carry, changes), (by_time, positions), reverse=run.reverse
    )
    original.write(module, changes)
    return carry, jax.tree.map(lambda y: jnp.moveaxis(y, 0, time_axis), outputs)


def _runs_as_written(run: Run) -> bool:
    unrolled = (run.unroll or 1) > 1 or jax.config.values["jax_disable_jit"]
    return run.engine == "reference" or unrolled


def _spare_carry(carry: PyTree, fresh: PyTree, run: Run) -> PyTree:
    """What each row computes on at skipped steps: the carry of its first valid step."""
    assert run.mask is not None
    restart = first_valid(run.mask, run.restarts, reverse=run.reverse)
    return stand_ins(run.mask.any(-1), carry if restart is None else select(restart, fresh, carry))
