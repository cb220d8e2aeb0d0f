"""A step for one example, run over a ragged batch of sequences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._cached_calls import call_cached
from jaxrnn._layout import Layout
from jaxrnn._masking import Run, inert_if_unused, one_skipped_step, place_like_batch, restarts_of
from jaxrnn._tracing import trace
from jaxrnn._types import Array, PyTree, is_static, shapes_of
from jaxrnn.control._examples import as_batch, returning_pair
from jaxrnn.control._lockstep import anyone
from jaxrnn.engines._reference import masked_scan


def scan(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """Runs `for x in xs: carry, y = step(carry, x)` for each example and returns `(carry, ys)`.

    A skipped step leaves the carry as it was and gives zero outputs. What `xs` holds there, even
    NaN, changes no result and no gradient.

    Args:
        step: Maps one example's carry and one step of its input to `(carry, y)`. It may close over
            modules and arrays, and gradients reach those.
        init: A pytree of arrays `[batch, ...]`. A scalar stands for all examples.
        xs: A pytree of arrays `[batch, time, ...]`.
        seq_lengths: Integers `[batch]`; later steps are skipped.
        mask: Flags `[batch, time]`; steps marked False are skipped.
        resets: Flags `[batch, time]`; True starts a new segment from the example's `init`.
        reverse: Read from last to first. As in `lax.scan`, each `y` sits at its `x`'s position.

    Example:
        >>> xs = jnp.array([[1, 2, 3], [4, 5, 6]])
        >>> total, ys = jaxrnn.scan(lambda s, x: (s + x, s + x), 0, xs, seq_lengths=[3, 2])
        >>> total.tolist(), ys.tolist()
        ([6, 9], [[1, 3, 6], [4, 9, 0]])
    """
    leading = {jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(xs)}
    if len(leading) != 1 or len(shape := leading.pop()) != 2:
        raise ValueError(
            f"xs has shape {shapes_of(xs)}, but scan needs arrays that share their leading axes "
            "[batch, time]. Put a value without a time axis into init, or close over it."
        )
    layout = Layout(shape[:1], shape[1], time_major=False)
    batched = jax.vmap(returning_pair("step", step))

    def run(init: PyTree, xs: PyTree, *flags: Array | None) -> tuple[PyTree, PyTree]:
        xs, (lengths, mask, resets) = jax.tree.map(jnp.asarray, (xs, flags))
        init = place_like_batch(as_batch("init", init, shape[0]), xs, layout.batch_shape)
        mask, resets = layout.valid_steps(lengths, mask), layout.as_flags(resets)
        if is_static(layout.steps) and layout.steps == 0:
            blank, skipped = one_skipped_step(xs, layout.batch_shape)
            carry, ys = _run(batched, init, blank, Run(1, skipped))
            return carry, jax.tree.map(lambda y: y[:, :0], ys)
        restarts = None if resets is None else restarts_of(resets, mask, reverse=reverse)
        return _run(batched, init, xs, Run(1, mask, restarts, init, bool(reverse)))

    flags = layout.checked_flags("mask", mask), layout.checked_flags("resets", resets)
    return call_cached(run, init, xs, layout.checked_lengths(seq_lengths), *flags)


def _run(step: Callable[..., PyTree], init: PyTree, xs: PyTree, run: Run) -> tuple[PyTree, PyTree]:
    def loop(init: PyTree, xs: PyTree, run: Run) -> tuple[PyTree, PyTree]:
        return masked_scan(lambda _, carry, x, __: step(carry, x), None, init, xs, run)

    if run.mask is None:
        return loop(init, xs, run)
    traced, closure = trace(loop, init, xs, run)
    return traced(inert_if_unused(anyone(run.mask), closure), init, xs, run)
