"""A loop that stops when no row is live, and that has derivatives of every kind.

Without derivatives it is a `lax.while_loop`. Its derivatives are those of a tree of short scans in
which each subtree is skipped if no row is live, and is recomputed in the backward pass. Work then
follows the steps taken, and memory grows with the logarithm of `max_steps`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxrnn._loop_types import trace_body, widen
from jaxrnn._tracing import Traced, restricted
from jaxrnn._types import Array, PyTree
from jaxrnn.control._lockstep import anyone

_LEAF_STEPS = 8
_FAN_OUT = 16


class Progress(NamedTuple):
    """`live` flags the rows that run step `position`; its shape is the batch's."""

    position: Array
    live: Array
    state: PyTree


def repeated(leaf: Array, count: int, axis: int) -> Array:
    """`count` copies along a new axis."""
    return jnp.moveaxis(lax.broadcast(leaf, (count,)), 0, axis)


def bounded_loop(
    step: Callable[[Array, Array, PyTree], tuple[Array, PyTree, PyTree]],
    live: Array,
    state: PyTree,
    *,
    max_steps: int,
) -> tuple[Array, PyTree, PyTree]:
    """Repeats `step(position, live, state) -> (live, state, outputs)` and returns the same three.

    For rows that are not live, even if that is all of them, `step` must leave the state as it is
    and give zero outputs. Outputs are stacked along a time axis that follows the batch axes.
    """

    def advance(now: Progress) -> tuple[Progress, PyTree]:
        # The tree's last leaf may reach past `max_steps`.
        allowed = now.position < max_steps
        live, state, outputs = step(now.position, now.live & allowed, now.state)
        return widen(Progress(now.position + 1, live | (now.live & ~allowed), state), now), outputs

    start, (traced, closure) = trace_body(advance, Progress(jnp.zeros((), jnp.int32), live, state))
    if max_steps == 0:
        return start.live, start.state, _blank_outputs(traced, 0, live.ndim)
    end, outputs = _loop(traced, max_steps, closure, start)
    return end.live, end.state, outputs


# Both forms must keep a mapped axis in front: `custom_jvp` assumes that they agree under `vmap`.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _loop(advance: Traced, max_steps: int, closure: list[Array], start: Progress) -> PyTree:
    time_axis = start.live.ndim

    def body(state: tuple[Progress, PyTree]) -> tuple[Progress, PyTree]:
        now, buffers = state
        new, outputs = advance(closure, now)
        write = functools.partial(
            lax.dynamic_update_index_in_dim,
            index=now.position,
            axis=time_axis,
            allow_negative_indices=False,
        )
        return new, jax.tree.map(write, buffers, outputs)

    state = start, _blank_outputs(advance, max_steps, time_axis)
    return lax.while_loop(lambda state: _goes_on(state[0], max_steps), body, state)


def _goes_on(now: Progress, max_steps: int) -> Array:
    return (now.position < max_steps) & anyone(now.live)


def _blank_outputs(advance: Traced, steps: int, time_axis: int) -> PyTree:
    return jax.tree.map(lambda blank: repeated(blank, steps, time_axis), advance.blank_results()[1])


def _tree_of_scans(
    advance: Traced, max_steps: int, closure: list[Array], start: Progress
) -> PyTree:
    def run(sizes: list[int], now: Progress) -> PyTree:
        if len(sizes) == 1:
            return lax.scan(lambda now, _: advance(closure, now), now, length=sizes[0])
        body = jax.checkpoint(lambda now, _: run_if_live(sizes[1:], now), prevent_cse=False)
        now, outputs = lax.scan(body, now, length=sizes[0])
        return now, jax.tree.map(lambda y: lax.collapse(y, 0, 2), outputs)

    def run_if_live(sizes: list[int], now: Progress) -> PyTree:
        def skip(now: Progress) -> PyTree:
            return now, _blank_outputs(advance, math.prod(sizes), 0)

        return lax.cond(_goes_on(now, max_steps), functools.partial(run, sizes), skip, now)

    end, outputs = run(_tree_sizes(max_steps), start)
    return end, jax.tree.map(lambda y: jnp.moveaxis(y[:max_steps], 0, start.live.ndim), outputs)


def _tree_sizes(max_steps: int) -> list[int]:
    """The lengths of the scans from the root down; their product is just `max_steps` or more."""
    sizes, levels = [], 1
    while _LEAF_STEPS * _FAN_OUT**levels < max_steps:
        levels += 1
    below = math.ceil(max_steps / _LEAF_STEPS)
    for remaining in range(levels, 0, -1):
        sizes.append(max(1, math.ceil(below ** (1 / remaining) - 1e-9)))
        below = math.ceil(below / sizes[-1])
    return [*sizes, max(1, math.ceil(max_steps / math.prod(sizes)))]


@functools.partial(_loop.defjvp, symbolic_zeros=True)
def _differentiate(advance: Traced, max_steps: int, primals: PyTree, tangents: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def run(*leaves: Array) -> PyTree:
        return _tree_of_scans(advance, max_steps, *structure.unflatten(leaves))

    fn = restricted(run, leaves, list(moving))
    return jax.jvp(fn, [leaves[i] for i in moving], list(moving.values()))
