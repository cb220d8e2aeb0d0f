"""The driver that runs a cell over whole sequences."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Hashable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._cached_calls import call_compiled, call_retraced, only_arrays
from jaxrnn._carry import starting_carries
from jaxrnn._context import Context, as_key
from jaxrnn._layout import Layout
from jaxrnn._masking import Run, one_skipped_step, place_like_batch, restarts_of, to_reverse_order
from jaxrnn._per_row import needs_own_rows, row_by_row, spread_over_rows
from jaxrnn._types import Array, Engine, PyTree, Randomness, is_static
from jaxrnn.cells._base import Cell, step_through
from jaxrnn.cells._foreign import adapt
from jaxrnn.engines._remat import rematerialized


def dynamic_rnn(
    cell: Any,
    inputs: PyTree,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    initial_carry: PyTree = None,
    constants: PyTree = None,
    reverse: bool = False,
    keep_order: bool = False,
    time_major: bool = False,
    rngs: Randomness | None = None,
    unroll: int | bool | None = None,
    remat: bool = False,
    engine: Engine = "auto",
) -> tuple[PyTree, PyTree]:
    """Runs `cell` over sequences and returns `(final carry, outputs)`.

    A skipped step leaves the carry as it was and gives zero outputs. What the inputs hold there,
    even NaN, changes no result and no gradient.

    Args:
        cell: One of jaxrnn's cells, one of Flax's, or any object with Flax's cell protocol.
        inputs: A pytree of arrays shaped `[*batch, time, *features]`.
        seq_lengths: Integers `[*batch]`; later steps are skipped. A length out of range is an
            error if it is concrete and is clamped if it is traced.
        mask: Flags `[*batch, time]`; steps marked False are skipped.
        resets: Flags `[*batch, time]`; True starts a new segment from the cell's own initial carry.
        initial_carry: By default `cell.initialize_carry(...)`.
        constants: A pytree handed to every step of the cells that take `constants=`.
        reverse: Read each row's valid steps from last to first.
        keep_order: With `reverse`, put each output at its input's position. Otherwise the first
            output belongs to the last valid step.
        time_major: Inputs, outputs, `mask` and `resets` have the time axis first.
        rngs: A key, `nnx.Rngs` or `nnx.RngStream`, for dropout.
        unroll: Steps per turn of the compiled loop; by default chosen for the platform. True
            leaves no loop, as TensorFlow's `static_rnn`.
        remat: Recompute steps in the backward pass, so that training memory grows with the
            square root of the step count.
        engine: "scan" is the tuned loop, "fused" a kernel for Hopper GPUs, and "reference" a plain
            `lax.scan`. `which_engine` tells what "auto" takes.

    Example:
        >>> cell = jaxrnn.GRUCell(3, 5, rngs=nnx.Rngs(0))
        >>> carry, outputs = jaxrnn.dynamic_rnn(cell, jnp.ones((2, 9, 3)), seq_lengths=[9, 4])
        >>> outputs.shape, bool(jnp.allclose(outputs[1, 3], carry[1])), bool(outputs[1, 4:].any())
        ((2, 9, 5), True, False)
    """
    adapted = adapt(cell)
    check_options(engine, unroll)
    layout = Layout.of(inputs, adapted.num_feature_axes, time_major=time_major)
    arrays = (
        inputs,
        layout.checked_lengths(seq_lengths),
        layout.checked_flags("mask", mask),
        layout.checked_flags("resets", resets),
        initial_carry,
        Context(constants, as_key(rngs), step=None),
    )
    options: dict[str, Hashable] = {
        "layout": layout,
        "reverse": bool(reverse),
        "reorder": reverse and not keep_order,
        "engine": engine,
        # True equals 1 in a cache key, so it travels as the number of steps.
        "unroll": max(layout.steps, 1) if unroll is True else unroll,
        "remat": bool(remat),
    }
    if adapted.pins_devices:
        return _run(cell, *arrays, **options)  # type: ignore[arg-type]
    call = call_compiled if adapted.compilable and only_arrays(constants) else call_retraced
    return call(_run, cell, *arrays, **options)


def check_options(engine: Engine, unroll: int | bool | None) -> None:
    if engine not in get_args(Engine):
        raise ValueError(f"Unknown engine {engine!r}. Choose one of {get_args(Engine)}.")
    if not (
        unroll is None or unroll is False or (isinstance(unroll, numbers.Integral) and unroll > 0)
    ):
        raise ValueError(f"unroll must be None, a bool or a positive integer, not {unroll!r}.")


def _run(
    cell: Any,
    inputs: PyTree,
    lengths: Array | None,
    mask: Array | None,
    resets: Array | None,
    carry: PyTree,
    context: Context,
    *,
    layout: Layout,
    reverse: bool,
    reorder: bool,
    engine: Engine,
    unroll: int | None,
    remat: bool,
) -> tuple[PyTree, PyTree]:
    cell, batch_shape, time_axis = adapt(cell), layout.batch_shape, len(layout.batch_shape)
    inputs, lengths, mask, resets = jax.tree.map(jnp.asarray, (inputs, lengths, mask, resets))
    inputs, resets = layout.to_batch_major(inputs), layout.as_flags(resets)
    mask, steps = layout.valid_steps(lengths, mask), layout.steps
    if empty := is_static(steps) and steps == 0:
        (inputs, mask), resets, steps = one_skipped_step(inputs, batch_shape), None, 1

    one_step = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape[:time_axis] + a.shape[time_axis + 1 :], a.dtype),
        inputs,
    )
    start = functools.partial(cell.start, one_step, context)
    carry, own = starting_carries(start, carry, batch_shape, needs_own=resets is not None)
    carry, own = place_like_batch((carry, own), inputs, batch_shape)

    restarts = None if resets is None else restarts_of(resets, mask, reverse=reverse)
    fresh = None if resets is None else own
    run = Run(time_axis, mask, restarts, fresh, reverse, unroll, engine, layout.time_major)
    context = Context(
        context.constants, context.key, lax.iota(jnp.int32, steps), time_axis=time_axis
    )

    def advance(cell: Cell, *arguments: Any) -> tuple[PyTree, PyTree]:
        fn = (
            functools.partial(step_through, cell)
            if engine == "reference"
            else cell.advance_sequence
        )
        return (row_by_row(fn, own, batch_shape) if by_row else fn)(*arguments)

    if by_row := needs_own_rows(carry, own, run, batch_shape):
        carry = spread_over_rows(carry, own, batch_shape)
    if remat and is_static(steps):
        carry, outputs = rematerialized(advance, cell, carry, inputs, context, run)
    else:
        carry, outputs = advance(cell, carry, inputs, context, run)

    if reorder:
        outputs = to_reverse_order(mask, outputs, time_axis)
    if empty:
        outputs = jax.tree.map(lambda y: lax.slice_in_dim(y, 0, 0, axis=time_axis), outputs)
    return carry, layout.from_batch_major(outputs)
