"""The forward and backward pass of the tuned scan.

Only the recurrent products stay in the step. The input projection, the gradient of the inputs
and the gradients of all kernels are one product for each chunk of steps.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._masking import select, zero_skipped
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._recurrence import Affine, Gates, Products, Recurrence, State, Weights
from jaxrnn.engines._schedule import Chunk, Schedule, get, put


class Rows(NamedTuple):
    """The operands that have a batch axis, which comes first."""

    state: State
    inputs: Array  # [batch, time, features]
    scale: Array | None  # [batch, time or 1, features]; the state dropout mask
    mask: Array | None  # [batch, time]
    restarts: Array | None  # [batch, time]


class Saved(NamedTuple):
    """For each step, the state that it began with and what it kept, `[time, batch, width]`."""

    state: State
    kept: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Passes:
    recurrence: Recurrence
    schedule: Schedule
    weights: Weights
    rows: Rows
    reverse: bool

    def forward(self, save: bool) -> tuple[tuple[State, Array], Saved | None]:
        """`((final state, outputs), saved)`."""
        recurrence, schedule, rows = self.recurrence, self.schedule, self.rows
        weights = self._narrow_kernels()

        def visit(chunk: Chunk, state: State, buffers: PyTree) -> PyTree:
            projected = recurrence.dot(self._inputs(chunk), weights.input.kernel)
            projected = projected.reshape(chunk.size, chunk.rows, -1)

            def step(offset: Array, loop: PyTree) -> PyTree:
                state, (outputs, saved) = loop
                time = chunk.start + offset
                live, restart, scale = self._conditions(chunk, time)
                start = state if restart is None else zero_skipped(~restart, state)
                products = Products(recurrence, weights)
                blocks = _blocks(projected, offset, chunk.rows, recurrence.gate_count)
                new = recurrence.advance(weights, start, blocks, scale, products)
                output = zero_skipped(live, new[-1]).astype(recurrence.dtype)
                if save:
                    saved = _store(saved, Saved(start, _joined(products.kept)), time)
                return select(live, new, state), (put(outputs, output[:, None], 0, time, 0), saved)

            return schedule.over_steps(chunk, step, (state, buffers), descending=self.reverse)

        shape = (*rows.inputs.shape[:2], rows.state[-1].shape[-1])
        outputs = self._buffer(shape, recurrence.dtype, zeroed=bool(schedule.tiers))
        saved = None
        if save:
            one_step = Saved(rows.state, jax.eval_shape(_joined, self._kept_structs()))
            saved = jax.tree.map(lambda a: self._buffer((shape[1], *a.shape), a.dtype), one_step)
        state, (outputs, saved) = schedule.over_chunks(
            visit, rows.state, (outputs, saved), rows.mask, descending=self.reverse
        )
        return (state, outputs), saved

    def backward(
        self, saved: Saved, d_state: State, d_outputs: Array
    ) -> tuple[Weights, State, Array]:
        """The cotangents of the weights, the initial state and the inputs."""
        recurrence, schedule, rows = self.recurrence, self.schedule, self.rows
        weights = self._narrow_kernels()
        transposed = {name: affine.kernel.T for name, affine in weights.recurrent.items()}
        input_kernel_t = weights.input.kernel.T
        kept_structs = self._kept_structs()

        def step(chunk: Chunk, offset: Array, by_row: PyTree) -> tuple[PyTree, PyTree]:
            d_state, d_pointwise = by_row
            time = chunk.start + offset
            live, restart, scale = self._conditions(chunk, time)
            start = tuple(_blocks(a, time, chunk.rows, 1)[0] for a in saved.state)
            kept = {
                name: _blocks(saved.kept[name], time, chunk.rows, len(blocks))
                for name, blocks in kept_structs.items()
            }
            d_output = get(d_outputs, (0, time, 0), (chunk.rows, 1, d_outputs.shape[-1]))[:, 0]
            d_new = (*d_state[:-1], d_state[-1] + d_output.astype(recurrence.state_dtype))
            pulled = _pull_back(recurrence, weights, transposed, start, kept, scale, d_new)
            # Skipped rows ran on whatever the buffers held, so nothing of theirs may be used.
            d_start, d_vectors, *factors = pulled
            d_start = d_start if restart is None else zero_skipped(~restart, d_start)
            d_pointwise = jax.tree.map(jnp.add, d_pointwise, zero_skipped(live, d_vectors))
            return (select(live, d_start, d_state), d_pointwise), zero_skipped(live, factors)

        def visit(chunk: Chunk, by_row: PyTree, totals: PyTree) -> PyTree:
            def step_and_store(offset: Array, loop: PyTree) -> PyTree:
                by_row, factors = step(chunk, offset, loop[0])
                return by_row, _store(loop[1], factors, offset)

            factors = jax.tree.map(
                lambda a: self._buffer((chunk.size, *a.shape), a.dtype, zeroed=schedule.overlaps),
                jax.eval_shape(functools.partial(step, chunk), 0, by_row)[1],
            )
            by_row, factors = schedule.over_steps(
                chunk, step_and_store, (by_row, factors), descending=not self.reverse
            )
            operands, d_products, d_projected = jax.tree.map(
                lambda a: a.reshape(-1, a.shape[-1]), factors
            )
            if d_projected is None:
                d_projected = d_products["hidden"]
            d_input, d_recurrent, d_inputs = totals
            d_input = self._accumulate(d_input, self._inputs(chunk), d_projected)
            d_recurrent = {
                name: self._accumulate(total, operands[name], d_products[name])
                for name, total in d_recurrent.items()
            }
            d_window = recurrence.dot(d_projected, input_kernel_t).astype(d_inputs.dtype)
            d_window = d_window.reshape(chunk.size, chunk.rows, -1).swapaxes(0, 1)
            if schedule.overlaps:
                d_window += get(d_inputs, (0, chunk.start, 0), d_window.shape)
            return by_row, (d_input, d_recurrent, put(d_inputs, d_window, 0, chunk.start, 0))

        def zeros(like: Array, *leading: int) -> Array:
            return self._buffer((*leading, *like.shape), like.dtype, zeroed=True)

        # Vectors are summed over the batch once, at the end, rather than at every step.
        d_pointwise = jax.tree.map(lambda a: zeros(a, schedule.batch), self.weights.pointwise)
        d_inputs = self._buffer(
            rows.inputs.shape, rows.inputs.dtype, zeroed=schedule.overlaps or bool(schedule.tiers)
        )
        totals = (*jax.tree.map(zeros, (self.weights.input, self.weights.recurrent)), d_inputs)
        (d_state, d_pointwise), (d_input, d_recurrent, d_inputs) = schedule.over_chunks(
            visit, (d_state, d_pointwise), totals, rows.mask, descending=not self.reverse
        )
        d_pointwise = jax.tree.map(lambda a: a.sum(0), d_pointwise)
        return Weights(d_input, d_recurrent, d_pointwise), d_state, d_inputs

    def _narrow_kernels(self) -> Weights:
        """The weights with kernels in the dtype of the products, converted once."""

        def narrow(affine: Affine) -> Affine:
            return affine._replace(kernel=affine.kernel.astype(self.recurrence.dtype))

        input, recurrent, pointwise = self.weights
        return Weights(narrow(input), {k: narrow(v) for k, v in recurrent.items()}, pointwise)

    def _kept_structs(self) -> dict[str, Gates]:
        def probe(weights: Weights, state: State) -> dict[str, Gates]:
            products = Products(self.recurrence, weights)
            blocks = _zero_blocks(self.recurrence, weights, state)
            self.recurrence.advance(weights, state, blocks, None, products)
            return products.kept

        return jax.eval_shape(probe, self.weights, self.rows.state)

    def _buffer(self, shape: tuple[int, ...], dtype: jnp.dtype, *, zeroed: bool = False) -> Array:
        like = self.rows.inputs
        # Only zeros_like carries over the manual axes of shard_map.
        if zeroed or jax.typeof(like).manual_axis_type.varying:
            return jnp.zeros_like(like, dtype, shape)
        return lax.empty(shape, dtype)

    def _inputs(self, chunk: Chunk) -> Array:
        """The chunk's inputs as `[steps * rows, features]`, zero at skipped steps."""
        inputs, mask = self.rows.inputs, self.rows.mask
        window = get(inputs, (0, chunk.start, 0), (chunk.rows, chunk.size, inputs.shape[-1]))
        live = None if mask is None else get(mask, (0, chunk.start), window.shape[:2])
        return zero_skipped(live, window).swapaxes(0, 1).reshape(-1, inputs.shape[-1])

    def _conditions(self, chunk: Chunk, time: Array) -> tuple[Array | None, ...]:
        """The mask, the restarts and the state dropout mask at one step."""

        def at_time(array: Array) -> Array:
            # A variational mask has one step, to which the slice is clamped.
            features = array.shape[2:]
            return get(array, (0, time, *[0] * len(features)), (chunk.rows, 1, *features))[:, 0]

        return jax.tree.map(at_time, (self.rows.mask, self.rows.restarts, self.rows.scale))

    def _accumulate(self, total: Affine, operand: Array, cotangent: Array) -> Affine:
        kernel = total.kernel + self.recurrence.dot(operand, cotangent, contract=(0, 0))
        return Affine(kernel, None if total.bias is None else total.bias + cotangent.sum(0))


class _Replay(Products):
    """Returns the saved values, and passes cotangents on as the real products would."""

    def __init__(
        self,
        recurrence: Recurrence,
        weights: Weights,
        transposed: dict[str, Array],
        saved: dict[str, Gates],
    ) -> None:
        super().__init__(recurrence, weights)
        self.transposed = transposed
        self.saved = saved
        self.operands: dict[str, Array] = {}

    def __call__(self, name: str, operand: Array, *addends: Array | None) -> Gates:
        def pull(_: None, d_blocks: Gates) -> PyTree:
            d_operand = self.recurrence.dot(jnp.concatenate(d_blocks, -1), self.transposed[name])
            d_addends = (None if a is None else d for a, d in zip(addends, d_blocks, strict=True))
            return d_blocks, d_operand, tuple(d_addends)

        replay = jax.custom_vjp(lambda blocks, operand, addends: blocks)
        replay.defvjp(lambda blocks, operand, addends: (blocks, None), pull)
        self.operands[name] = operand
        return replay(self.saved[name], operand, addends)

    def keep(self, name: str, *blocks: Array) -> Gates:
        # The blocks are replayed as zeros, without their bias.
        return tuple(map(jnp.add, blocks, self.saved[name]))


def _pull_back(
    recurrence: Recurrence,
    weights: Weights,
    transposed: dict[str, Array],
    start: State,
    kept: dict[str, Gates],
    scale: Array | None,
    d_new: State,
) -> PyTree:
    """Differentiates one step's equations at the saved values.

    Returns the cotangents of the state and the pointwise weights, then the factors of the kernels'
    gradients: each product's operand, each product's cotangent, and the cotangent of the input
    projection, or None where that is the same as the hidden product's.
    """

    def replay(state: State, pointwise: PyTree, blocks: Gates, kept: PyTree) -> PyTree:
        products = _Replay(recurrence, weights, transposed, kept)
        unbiased = Weights(Affine(weights.input.kernel), weights.recurrent, pointwise)
        return recurrence.advance(unbiased, state, blocks, scale, products), products.operands

    rows = start[0].shape[0]
    by_row = jax.tree.map(lambda a: jnp.broadcast_to(a, (rows, *a.shape)), weights.pointwise)
    blocks = _zero_blocks(recurrence, weights, start)
    _, pull, operands = jax.vjp(replay, start, by_row, blocks, kept, has_aux=True)
    d_start, d_pointwise, d_blocks, d_kept = pull(d_new)
    d_products = _joined({name: d_kept[name] for name in operands})
    same = len(kept["hidden"]) == len(blocks) and set(kept) - {"hidden"} <= set(operands)
    return (
        d_start,
        d_pointwise,
        operands,
        d_products,
        None if same else jnp.concatenate(d_blocks, -1),
    )


def _zero_blocks(recurrence: Recurrence, weights: Weights, state: State) -> Gates:
    shape = (state[0].shape[0], weights.input.kernel.shape[-1] // recurrence.gate_count)
    return (jnp.zeros_like(state[0], shape=shape),) * recurrence.gate_count


def _blocks(buffer: Array, time: Array, rows: int, count: int) -> Gates:
    """One step of a buffer as `count` blocks.

    Each has its own slice: XLA on a CPU runs several slices of one dynamic slice 4 times slower.
    """
    width = buffer.shape[-1] // count
    return tuple(get(buffer, (time, 0, k * width), (1, rows, width))[0] for k in range(count))


def _joined(blocks: dict[str, Gates]) -> dict[str, Array]:
    return {name: jnp.concatenate(parts, -1) for name, parts in blocks.items()}


def _store(buffers: PyTree, values: PyTree, time: Array) -> PyTree:
    return jax.tree.map(lambda buffer, value: put(buffer, value[None], time, 0, 0), buffers, values)
