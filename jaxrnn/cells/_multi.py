"""A stack of cells that acts as one."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._carry import carries_in
from jaxrnn._context import Context
from jaxrnn._masking import Run
from jaxrnn._placement import colocate
from jaxrnn._types import PyTree, is_static
from jaxrnn.cells._base import Cell
from jaxrnn.cells._foreign import adapt
from jaxrnn.engines._segmented import SEGMENT_STEPS, in_segments


class MultiRNNCell(Cell):
    """Feeds each cell's output to the next. The carry is a tuple of the cells' carries.

    Over a sequence it runs layer by layer, so each cell keeps its fast engine.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> cells = [jaxrnn.LSTMCell(3, 5, rngs=rngs), jaxrnn.GRUCell(5, 4, rngs=rngs)]
        >>> carry, outputs = jaxrnn.dynamic_rnn(jaxrnn.MultiRNNCell(cells), jnp.ones((2, 9, 3)))
        >>> len(carry), outputs.shape
        (2, (2, 9, 4))
    """

    def __init__(self, cells: Iterable[Any]) -> None:
        self.cells = nnx.List(cells)
        if not self.inner_cells:
            raise ValueError("MultiRNNCell needs at least one cell.")

    @property
    def inner_cells(self) -> tuple[Cell, ...]:
        return tuple(map(adapt, self.cells))

    @property
    def num_feature_axes(self) -> Any:
        return self.cells[0].num_feature_axes

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        cells, carries = self.inner_cells, []
        for index, cell in enumerate(cells):
            carries.append(cell.start(inputs, context.child(index)))
            if index + 1 < len(cells):
                inputs = cell.output_structs(inputs, context)
        return tuple(carries)

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        carries = carries_in(carry, len(self.cells))
        for index, cell in enumerate(self.inner_cells):
            inputs = colocate(inputs, carries[index])
            carries[index], inputs = cell.advance(carries[index], inputs, context.child(index))
        return _in_sequence_of(carry, carries), inputs

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        (steps,) = jnp.shape(context.step)
        if is_static(steps) and steps > 2 * SEGMENT_STEPS and not self.pins_devices:
            # Otherwise the lower layers' outputs would be held for the whole sequence.
            return in_segments(MultiRNNCell._by_layer, self, carry, inputs, context, run)
        return self._by_layer(carry, inputs, context, run)

    def _by_layer(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        carries = carries_in(carry, len(self.cells))
        for index, cell in enumerate(self.inner_cells):
            fresh = None if run.restarts is None else run.fresh_carry[index]
            carries[index], inputs = cell.advance_sequence(
                carries[index],
                colocate(inputs, carries[index]),
                context.child(index),
                dataclasses.replace(run, fresh_carry=fresh),
            )
        return _in_sequence_of(carry, carries), inputs


def _in_sequence_of(carry: PyTree, parts: list[PyTree]) -> PyTree:
    return jax.tree.structure(carry, is_leaf=lambda node: node is not carry).unflatten(parts)
