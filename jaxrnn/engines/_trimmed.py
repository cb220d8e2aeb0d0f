"""A scan that leaves out the steps before the first and after the last that any row needs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._masking import where
from jaxrnn._tracing import Traced, trace
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._program import Target, shortcut
from jaxrnn.engines._windows import get, store


def trimmed_scan(
    body: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    state: PyTree,
    by_time: PyTree,
    needed: Array,
    *,
    reverse: bool,
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, for a body that keeps the state and gives zeros where `needed[time]` is False.

    All steps run under a derivative, which needs a fixed number of them. So they do where a count
    that depends on the data is slow: on an accelerator, and under `vmap`.
    """
    traced, closure = trace(body, state, jax.tree.map(lambda leaf: leaf[0], by_time))

    def whole(operands: PyTree) -> PyTree:
        closure, state, by_time, _ = operands
        return lax.scan(functools.partial(traced, closure), state, by_time, reverse=reverse)

    def fast(target: Target, operands: PyTree) -> PyTree:
        trims = target.on_cpu and not target.mapped
        return _over_span(traced, reverse, *operands) if trims else whole(operands)

    operands = closure, state, by_time, needed
    # Effects are owed at every step, and under shard_map the body may hold a collective.
    if traced.jaxpr.effects or jax.sharding.get_abstract_mesh().manual_axes:
        return whole(operands)
    return shortcut(fast, whole, operands)


def _over_span(
    body: Traced, reverse: bool, closure: list[Array], state: PyTree, by_time: PyTree, needed: Array
) -> PyTree:
    times = lax.iota(jnp.int32, needed.size)
    first, end = where(needed, times, needed.size).min(), where(needed, times + 1, 0).max()

    def advance(turn: Array, loop: PyTree) -> PyTree:
        time = first + end - 1 - turn if reverse else turn
        now = jax.tree.map(lambda leaf: get(leaf, (time,), (1,))[0], by_time)
        state, outputs = body(closure, loop[0], now)
        return state, store(loop[1], outputs, time)

    blanks = jax.tree.map(lambda y: lax.broadcast(y, needed.shape), body.blank_results()[1])
    return lax.fori_loop(first, end, advance, (state, blanks))
