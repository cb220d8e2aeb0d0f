"""Halves a decoder's arithmetic where the vocabulary is small beside the batch.

A built-in cell that reads an embedding multiplies the same few rows by its kernel at every step.
Here each row is multiplied once, and a step looks the products up.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._context import Context
from jaxrnn._types import Array, PyTree, is_static
from jaxrnn.cells import MultiRNNCell
from jaxrnn.cells._base import Cell
from jaxrnn.cells._builtin import BuiltinCell
from jaxrnn.cells._foreign import adapt
from jaxrnn.wrappers import DropoutWrapper

# Decoding may stop early, so the table may cost no more than the products of this many steps.
_AFFORDABLE_STEPS = 16


def tabulate(cell: Any, embed: Any, *, rows: int, max_steps: int) -> Cell | None:
    """A cell that takes tokens and equals `cell` after `embed`; None if that would not pay."""
    # Only of nnx.Embed is it known that each row depends on its own token alone.
    if type(embed) is not nnx.Embed or not is_static(rows):
        return None
    if not 1 < embed.num_embeddings <= rows * min(max_steps // 2, _AFFORDABLE_STEPS):
        return None
    return _reading_tokens(cell, embed(jnp.arange(embed.num_embeddings)))


def _reading_tokens(cell: Any, table: Array) -> Cell | None:
    if isinstance(adapt(cell), BuiltinCell):
        return _Lookup(cell, table)
    if type(cell) is MultiRNNCell and (first := _reading_tokens(cell.cells[0], table)):
        return MultiRNNCell([first, *cell.cells[1:]])
    keeps_inputs = type(cell) is DropoutWrapper and cell._dropout("input_rate") is None
    if keeps_inputs and (inner := _reading_tokens(cell.cell, table)):
        wrapper = copy.copy(cell)
        wrapper.cell = inner
        return wrapper
    return None


class _Lookup(Cell):
    def __init__(self, cell: BuiltinCell, table: Array) -> None:
        one_row = jax.ShapeDtypeStruct(table.shape[1:], table.dtype)
        recurrence, weights, _ = cell._prepare(cell.start(one_row, Context()), table, ())
        self.cell = cell
        self.table = nnx.data(table)
        self.projected = nnx.data(recurrence.dot(table, weights.input.kernel))

    def advance(self, carry: PyTree, inputs: Array, context: Context) -> tuple[PyTree, PyTree]:
        recurrence, weights, state = self.cell._prepare(carry, self.table, inputs.shape)
        blocks = jnp.split(jnp.take(self.projected, inputs, axis=0), recurrence.gate_count, -1)
        scale = context.state_scale(state[-1])
        state = recurrence.advance(weights, state, blocks, scale, recurrence.products(weights))
        return jax.tree.structure(carry).unflatten(state), state[-1].astype(recurrence.dtype)
