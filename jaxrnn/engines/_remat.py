"""Runs a sequence in about √T segments, and keeps for the backward pass only their first carries.

`jax.checkpoint` inside a `lax.scan` would hold time-major copies of the inputs, the outputs and
both their cotangents, which is nearly all the memory that there is to save. These loops read and
write the batch-major arrays in place.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._context import Context
from jaxrnn._loop_types import in_container_of, loop_state, widen
from jaxrnn._masking import Run
from jaxrnn._stateful import Snapshot
from jaxrnn._tracing import trace, zeros_of_type
from jaxrnn._types import Array, PyTree, is_inexact
from jaxrnn.engines._program import Program, Target

Advance = Callable[[Any, PyTree, PyTree, Context, Run], tuple[PyTree, PyTree]]


class _Segments(NamedTuple):
    """Segments of one size, and `run(closure, state, window, start) -> (state, outputs)`."""

    starts: range
    run: Callable[..., PyTree]


def rematerialized(
    advance: Advance,
    cell: Any,
    carry: PyTree,
    inputs: PyTree,
    context: Context,
    run: Run,
    *,
    size: int | None = None,
) -> tuple[PyTree, PyTree]:
    """The results of `advance(cell, carry, inputs, context, run)`."""
    axis, (steps,) = run.batch_ndim, jnp.shape(context.step)
    size = size or math.isqrt(steps - 1) + 1
    snapshot, sequences = Snapshot.of(cell), (inputs, run.mask, run.restarts)

    def segment(state: PyTree, window: PyTree, start: Array) -> tuple[PyTree, PyTree]:
        (carry, changes), (inputs, mask, restarts) = state, window
        positions = _read(context.step, start, jax.tree.leaves(window)[0].shape[axis], 0)
        here = dataclasses.replace(context, step=positions)
        part = dataclasses.replace(run, mask=mask, restarts=restarts)
        (new, outputs), changes = snapshot.call(
            lambda c: advance(c, carry, inputs, here, part), changes
        )
        return (widen(in_container_of(carry, new), carry), changes), outputs

    first = jnp.int32(0)
    window = _read(sequences, first, size, axis)
    state = loop_state(lambda state: segment(state, window, first)[0], carry, snapshot)

    whole = steps - steps % size
    groups: list[_Segments] = []
    closed_over: list[list[Array]] = []
    for starts in filter(None, (range(0, whole, size), range(whole, steps, steps % size or 1))):
        example = state, _read(sequences, first, starts.step, axis), first
        traced, closure = trace(segment, *example)
        place = 0 if run.reverse else len(groups)
        groups.insert(place, _Segments(starts, traced))
        closed_over.insert(place, closure)
    if visible := traced.must_stay_visible:
        groups = [g._replace(run=jax.checkpoint(g.run, prevent_cse=False)) for g in groups]
    loops = _Loops(groups, traced.result_types()[1], steps, axis, run.reverse)
    call = loops.plain if visible else Program(loops.plain, loops.forward, loops.backward)
    (carry, changes), outputs = call((closed_over, state, sequences))
    snapshot.write(cell, changes)
    return carry, outputs


@dataclasses.dataclass(frozen=True)
class _Loops:
    groups: list[_Segments]  # In the order of reading.
    output_types: PyTree
    steps: int
    axis: int
    reverse: bool

    def plain(self, operands: PyTree) -> PyTree:
        return self.forward(None, operands, False)[0]

    def forward(self, _: Target | None, operands: PyTree, save: bool) -> tuple[PyTree, PyTree]:
        closed_over, state, sequences = operands
        outputs, saved = jax.tree.map(self._blank_outputs, self.output_types), []
        for group, values in zip(self.groups, closed_over, strict=True):

            def body(loop: PyTree, start: Array, group: Any = group, values: Any = values) -> Any:
                window = _read(sequences, start, group.starts.step, self.axis)
                state, made = group.run(values, loop[0], window, start)
                return (state, _write(loop[1], made, start, self.axis)), loop[0] if save else None

            (state, outputs), entries = lax.scan(
                body, (state, outputs), _as_array(group.starts), reverse=self.reverse
            )
            saved.append(entries)
        return (state, outputs), saved

    def backward(self, _: Target, operands: PyTree, saved: PyTree, cotangents: PyTree) -> PyTree:
        (closed_over, _, sequences), (d_state, d_outputs) = operands, cotangents
        d_closed_over, d_sequences = jax.tree.map(
            jnp.zeros_like, _inexact((closed_over, sequences))
        )
        for index, group in reversed(list(enumerate(self.groups))):

            def body(loop: PyTree, now: PyTree, group: Any = group, index: int = index) -> Any:
                (d_values, d_state, d_sequences), (start, state) = loop, now
                window, d_made = _read((sequences, d_outputs), start, group.starts.step, self.axis)
                arguments = closed_over[index], state, window, start
                more, d_state, d_window, _ = _pull_back(group.run, arguments, (d_state, d_made))
                d_sequences = _write(d_sequences, d_window, start, self.axis)
                return (jax.tree.map(jnp.add, d_values, more), d_state, d_sequences), None

            (d_closed_over[index], d_state, d_sequences), _ = lax.scan(
                body,
                (d_closed_over[index], d_state, d_sequences),
                (_as_array(group.starts), saved[index]),
                reverse=not self.reverse,
            )
        return d_closed_over, d_state, d_sequences

    def _blank_outputs(self, kind: Any) -> Array:
        shape = (*kind.shape[: self.axis], self.steps, *kind.shape[self.axis + 1 :])
        return zeros_of_type(kind.update(shape=shape))


def _inexact(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, tree)


def _pull_back(fn: Callable[..., PyTree], arguments: PyTree, cotangents: PyTree) -> PyTree:
    """`jax.vjp` in which None stands for the cotangent of an integer."""

    def of_inexact(parts: PyTree) -> PyTree:
        return _inexact(fn(*jax.tree.map(lambda a, b: a if b is None else b, arguments, parts)))

    return jax.vjp(of_inexact, _inexact(arguments))[1](cotangents)[0]


def _as_array(starts: range) -> Array:
    return jnp.arange(starts.start, starts.stop, starts.step, dtype=jnp.int32)


def _read(tree: PyTree, start: Array, size: int, axis: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size, axis), tree)


def _write(tree: PyTree, parts: PyTree, start: Array, axis: int) -> PyTree:
    return jax.tree.map(
        lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, axis), tree, parts
    )
