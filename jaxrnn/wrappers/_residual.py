"""A skip connection around a cell."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._context import Context
from jaxrnn._masking import Run, fill_skipped, zero_skipped
from jaxrnn._placement import colocate
from jaxrnn._types import PyTree, in_common_dtype, shapes_of
from jaxrnn.cells._base import step_through
from jaxrnn.wrappers._base import Wrapper


class ResidualWrapper(Wrapper):
    """Adds a cell's inputs to its outputs, leaf by leaf. The carry is untouched.

    Args:
        cell: Any cell, wrapper or stack.
        residual_fn: Called as `residual_fn(inputs, outputs)` on one step in place of the sum, for
            example to slice a wider input.

    Example:
        >>> cell = jaxrnn.GRUCell(6, 4, rngs=nnx.Rngs(0))
        >>> wrapped = jaxrnn.ResidualWrapper(cell, residual_fn=lambda x, y: x[..., :4] + y)
        >>> jaxrnn.RNN(wrapped)(jnp.ones((2, 9, 6))).shape
        (2, 9, 4)
    """

    def __init__(
        self, cell: Any, *, residual_fn: Callable[[PyTree, PyTree], PyTree] | None = None
    ) -> None:
        super().__init__(cell)
        self.residual_fn = residual_fn

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        carry, outputs = self.inner.advance(carry, inputs, context)
        return carry, (self.residual_fn or _add)(colocate(inputs, outputs), outputs)

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        combine = self.residual_fn
        if isinstance(combine, nnx.Module) and nnx.state(combine, nnx.Not(nnx.Param)):
            return step_through(self, carry, inputs, context, run, "residual_fn has a state")
        carry, outputs = self.inner.advance_sequence(carry, inputs, context, run)
        inputs = colocate(inputs, outputs)
        # The user's function may be singular at the values of skipped steps.
        operands = (
            (inputs, outputs) if combine is None else fill_skipped(run.mask, (inputs, outputs))
        )
        over_time = jax.vmap(combine or _add, run.batch_ndim, run.batch_ndim)
        return carry, zero_skipped(run.mask, over_time(*operands))


def _add(inputs: PyTree, outputs: PyTree) -> PyTree:
    if shapes_of(inputs) != shapes_of(outputs):
        raise ValueError(
            f"ResidualWrapper cannot add inputs of shape {shapes_of(inputs)} to outputs of shape "
            f"{shapes_of(outputs)}. Make them agree, or pass residual_fn=."
        )
    return jax.tree.map(lambda x, y: jnp.add(*in_common_dtype(x, y)), inputs, outputs)
