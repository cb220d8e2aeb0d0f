"""The forward and backward pass of the tuned scan.

Only the recurrent products stay in the step. The input projection, the gradient of the inputs
and the gradients of all kernels are one product for each chunk of steps.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._masking import select, zero_skipped
from jaxrnn._types import Array, PyTree, structs_of
from jaxrnn.engines._recurrence import (
    Affine,
    Gates,
    Multiply,
    Products,
    Recurrence,
    Rows,
    State,
    Weights,
)
from jaxrnn.engines._replay import adds_whole_projection, pull_back, zero_projection
from jaxrnn.engines._schedule import Schedule
from jaxrnn.engines._windows import Chunk, RowOrder, add_window, blocks_at, get, store, window

# For an offset in a chunk, the blocks of the input projection and what makes the other products.
ProductsAt = Callable[[Array], tuple[Gates, Products]]


class Saved(NamedTuple):
    """For each step, the state that it began with and what it kept, `[time, batch, width]`.

    Where each step begins with the previous output, `outputs` stands for that leaf of the state.
    """

    state: State
    kept: dict[str, Array]
    outputs: Array | None = None


@dataclasses.dataclass(frozen=True)
class Passes:
    recurrence: Recurrence
    schedule: Schedule
    weights: Weights
    rows: Rows
    reverse: bool
    order: RowOrder

    def forward(self, save: bool) -> tuple[tuple[State, Array], Saved | None]:
        """`((final state, outputs), saved)`."""
        recurrence, schedule = self.recurrence, self.schedule
        rows, weights = self.rows, self.weights
        if not save:
            size = sum(a.kernel.size for a in (weights.input, *weights.recurrent.values()))
            schedule = schedule.for_inference(size, recurrence.gate_count)
        start_chunk = self._forward_products(save)
        order, conditions = self.order, self._conditions()
        outputs_suffice = (
            rows.mask is None
            and rows.restarts is None
            and recurrence.dtype == recurrence.state_dtype
        )
        stored = slice(-1 if outputs_suffice else None)

        def visit(chunk: Chunk, state: State, buffers: PyTree) -> PyTree:
            products_at = start_chunk(chunk)

            def step(offset: Array, loop: PyTree) -> PyTree:
                state, outputs, saved = loop
                time = chunk.start + offset
                live, restart, scale = _at_time(conditions, chunk, time)
                start = state if restart is None else zero_skipped(~restart, state)
                blocks, products = products_at(offset)
                new = recurrence.advance(weights, start, blocks, scale, products)
                state = select(live, new, state)
                output = zero_skipped(live, state[-1]).astype(outputs.dtype)
                if save:
                    saved = store(saved, Saved(start[stored], _joined(products.kept)), time)
                return state, store(outputs, output, offset), saved

            outputs, saved = buffers
            loop = state, self._zeros((chunk.size, *state[-1].shape), outputs.dtype), saved
            state, made, saved = schedule.over_steps(chunk, step, loop, descending=self.reverse)
            return state, (add_window(outputs, made, chunk, order), saved)

        shape = (*rows.inputs.shape[:2], rows.state[-1].shape[-1])
        saved = None
        if save:
            one_step = Saved(rows.state[stored], jax.eval_shape(_joined, self._kept_structs()))
            saved = jax.tree.map(lambda a: self._zeros((shape[1], *a.shape), a.dtype), one_step)
        buffers = order.swap(self._zeros(shape, self._working.dtype)), saved
        state, (outputs, saved) = schedule.over_chunks(
            visit, order.sort(rows.state), buffers, conditions[0], descending=self.reverse
        )
        outputs = order.swap(outputs).astype(recurrence.dtype)
        if saved is not None and outputs_suffice:
            saved = saved._replace(outputs=outputs)
        return (order.restore(state), outputs), saved

    def backward(
        self, saved: Saved, d_state: State, d_outputs: Array
    ) -> tuple[Weights, State, Array]:
        """The cotangents of the weights, the initial state and the inputs."""
        recurrence, schedule = self.recurrence, self.schedule
        rows, weights = self.rows, self.weights
        input_kernel = self._operand(weights.input.kernel)
        # Short chunks are faster with a transposed copy; for long ones it is not worth the memory.
        input_kernel, contracted = (input_kernel.T, 0) if schedule.tiers else (input_kernel, 1)
        multiply_for = self._multipliers(weights.recurrent, transposed=True)
        order, conditions, kept_structs = self.order, self._conditions(), self._kept_structs()
        inputs_of, d_outputs = self._input_reader(), order.swap(d_outputs)

        def step(chunk: Chunk, d_made: Array, offset: Array, by_row: PyTree) -> PyTree:
            d_state, d_pointwise = by_row
            time = chunk.start + offset
            live, restart, scale = _at_time(conditions, chunk, time)
            start = self._saved_state(saved, chunk, time)
            kept = {
                name: blocks_at(saved.kept[name], time, chunk.rows, len(blocks))
                for name, blocks in kept_structs.items()
            }
            (d_output,) = blocks_at(d_made, offset, chunk.rows, 1)
            d_new = (*d_state[:-1], d_state[-1] + d_output.astype(recurrence.state_dtype))
            d_start, d_vectors, factors = pull_back(
                recurrence, weights, multiply_for(chunk.rows), start, kept, scale, d_new, live
            )
            d_start = d_start if restart is None else zero_skipped(~restart, d_start)
            d_pointwise = jax.tree.map(jnp.add, d_pointwise, d_vectors)
            return (select(live, d_start, d_state), d_pointwise), factors

        def visit(chunk: Chunk, by_row: PyTree, totals: PyTree) -> PyTree:
            step_here = functools.partial(step, chunk, window(d_outputs, chunk, order))

            def step_and_store(offset: Array, loop: PyTree) -> PyTree:
                by_row, factors = step_here(offset, loop[0])
                return by_row, store(loop[1], factors, offset)

            factors = jax.tree.map(
                lambda a: self._zeros((chunk.size, *a.shape), a.dtype),
                jax.eval_shape(step_here, 0, by_row)[1],
            )
            by_row, factors = schedule.over_steps(
                chunk, step_and_store, (by_row, factors), descending=not self.reverse
            )
            operands, d_products, d_projection = factors
            if d_projection is None:
                d_projection = d_products["hidden"]
            d_input, d_recurrent, d_inputs = totals
            d_input = self._accumulate(d_input, inputs_of(chunk), d_projection)
            d_recurrent = {
                name: self._accumulate(total, operands[name], d_products[name])
                for name, total in d_recurrent.items()
            }
            d_window = self._working.dot(d_projection, input_kernel, ((2,), (contracted,))).astype(
                d_inputs.dtype
            )
            d_inputs = add_window(d_inputs, d_window, chunk, order)
            return by_row, (d_input, d_recurrent, d_inputs)

        def zeros(like: Array, *leading: int) -> Array:
            return self._zeros((*leading, *like.shape), like.dtype)

        # Vectors are summed over the batch once, at the end, rather than at every step.
        d_pointwise = jax.tree.map(lambda a: zeros(a, schedule.batch), weights.pointwise)
        d_inputs = order.swap(self._zeros(rows.inputs.shape, self._working.dtype))
        totals = *jax.tree.map(zeros, (weights.input, weights.recurrent)), d_inputs
        (d_state, d_pointwise), (d_input, d_recurrent, d_inputs) = schedule.over_chunks(
            visit,
            (order.sort(d_state), d_pointwise),
            totals,
            conditions[0],
            descending=not self.reverse,
        )
        d_pointwise = jax.tree.map(lambda a: a.sum(0), d_pointwise)
        d_inputs = order.swap(d_inputs).astype(rows.inputs.dtype)
        return Weights(d_input, d_recurrent, d_pointwise), order.restore(d_state), d_inputs

    @property
    def _working(self) -> Recurrence:
        """Has the type of products and buffers.

        Most CPUs emulate 16-bit products, more slowly than they do 32-bit ones. And to write into
        a bfloat16 buffer, jax 0.10 converts all of it.
        """
        recurrence = self.recurrence
        wide = dataclasses.replace(recurrence, dtype=recurrence.state_dtype)
        return wide if self.schedule.on_cpu and recurrence.dtype.itemsize < 4 else recurrence

    def _operand(self, kernel: Array) -> Array:
        """A kernel rounded as the cell asks, once, outside the loop."""
        return kernel.astype(self.recurrence.dtype).astype(self._working.dtype)

    def _forward_products(self, save: bool) -> Callable[[Chunk], ProductsAt]:
        recurrence, weights = self.recurrence, self.weights
        input_kernel = self._operand(weights.input.kernel)
        kernels = dict(weights.recurrent)
        joint_size = weights.input.kernel.size + kernels["hidden"].kernel.size
        joins = functools.partial(self.schedule.joins_inputs, kernel_size=joint_size)
        # With one gate, joining the operands costs more than it saves.
        may_pay = not save and recurrence.gate_count > 1 and joins(self.schedule.batch)
        if may_pay and adds_whole_projection(recurrence, weights, self._kept_structs()):
            kernels["joint"] = Affine(jnp.vstack([weights.input.kernel, kernels["hidden"].kernel]))
        multiply_for, inputs_of = self._multipliers(kernels, transposed=False), self._input_reader()

        def apart(chunk: Chunk, projected: Array, offset: Array) -> tuple[Gates, Products]:
            blocks = blocks_at(projected, offset, chunk.rows, recurrence.gate_count)
            return blocks, Products(weights, multiply_for(chunk.rows))

        def joined(chunk: Chunk, inputs: Array, offset: Array) -> tuple[Gates, Products]:
            now = blocks_at(inputs, offset, chunk.rows, 1)[0].astype(recurrence.state_dtype)

            def multiply(name: str, operand: Array) -> Array:
                if name == "hidden":
                    name, operand = "joint", jnp.concatenate([now, operand], 1)
                return multiply_for(chunk.rows)(name, operand)

            return zero_projection(recurrence, weights, (now,)), Products(weights, multiply)

        def start_chunk(chunk: Chunk) -> ProductsAt:
            inputs = inputs_of(chunk)
            if "joint" in kernels and joins(chunk.rows):
                return functools.partial(joined, chunk, inputs)
            return functools.partial(apart, chunk, self._working.dot(inputs, input_kernel))

        return start_chunk

    def _multipliers(
        self, kernels: dict[str, Affine], *, transposed: bool
    ) -> Callable[[int], Multiply]:
        """For a number of rows, `operand @ kernel`, or the same with the transposed kernel."""
        dot, schedule = self._working.dot, self.schedule
        # Both layouts are made outside the loop; the compiler drops the unused one.
        layouts = {}
        for name, (kernel, _) in kernels.items():
            kernel = self._operand(kernel)
            layouts[name] = (kernel.T, kernel) if transposed else (kernel, kernel.T)

        def multiply(rows: int, name: str, operand: Array) -> Array:
            as_second, as_first = layouts[name]
            if schedule.puts_kernel_first(rows, as_first.size):
                return schedule.as_written(dot(as_first, operand, ((1,), (1,)))).T
            return dot(operand, as_second)

        return lambda rows: functools.partial(multiply, rows)

    def _accumulate(self, total: Affine, operand: Array, cotangent: Array) -> Affine:
        # XLA's faster CPU products take no transposed left operand.
        by_feature = self.schedule.as_written(operand.transpose(2, 0, 1))
        kernel = self._working.dot(by_feature, cotangent, ((1, 2), (0, 1)))
        bias = None if total.bias is None else total.bias + cotangent.sum((0, 1))
        return Affine(total.kernel + kernel, bias)

    def _kept_structs(self) -> dict[str, Gates]:
        def probe(weights: Weights, state: State) -> dict[str, Gates]:
            products = self.recurrence.products(weights)
            blocks = zero_projection(self.recurrence, weights, state)
            self.recurrence.advance(weights, state, blocks, None, products)
            return products.kept

        # Under a partly manual mesh, JAX would not take its own results back as arguments.
        return structs_of(jax.eval_shape(probe, self.weights, self.rows.state))

    def _saved_state(self, saved: Saved, chunk: Chunk, time: Array) -> State:
        stored = tuple(blocks_at(leaf, time, chunk.rows, 1)[0] for leaf in saved.state)
        if saved.outputs is None:
            return stored
        first, previous = (self.schedule.steps - 1, time + 1) if self.reverse else (0, time - 1)
        output = _at_time(saved.outputs, chunk, lax.max(previous, jnp.zeros_like(previous)))
        return *stored, jnp.where(time == first, self.rows.state[-1], output)

    def _zeros(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        """Under `shard_map` these vary over the same axes as the inputs."""
        return jnp.zeros_like(self.rows.inputs, dtype, shape)

    def _input_reader(self) -> Callable[[Chunk], Array]:
        """Gives a chunk's inputs as `[steps, rows, features]`, zero at skipped steps.

        Steps and rows stay apart, because merging them would gather a sharded batch.
        """
        sequences = self.order.swap((self.rows.mask, self.rows.inputs))
        return lambda chunk: zero_skipped(
            *jax.tree.map(lambda array: window(array, chunk, self.order), sequences)
        )

    def _conditions(self) -> PyTree:
        """The mask, the restarts and the state dropout mask, in the order of the state's rows."""
        return self.order.sort((self.rows.mask, self.rows.restarts, self.rows.scale))


def _at_time(tree: PyTree, chunk: Chunk, time: Array) -> PyTree:
    """One step of batch-major arrays. An array of one step serves all: the slice is clamped."""
    return jax.tree.map(lambda a: get(a, (0, time), (chunk.rows, 1))[:, 0], tree)


def _joined(blocks: dict[str, Gates]) -> dict[str, Array]:
    return {name: jnp.concatenate(parts, -1) for name, parts in blocks.items()}
