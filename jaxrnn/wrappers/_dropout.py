"""Dropout on a cell's inputs, outputs and state."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxrnn._context import Context, Dropout
from jaxrnn._masking import Run
from jaxrnn._types import Array, PyTree
from jaxrnn.cells._base import step_through
from jaxrnn.cells._foreign import select_leaves
from jaxrnn.wrappers._base import Wrapper

_RATES = ("input_rate", "output_rate", "state_rate")


class DropoutWrapper(Wrapper):
    """Drops elements of a cell's inputs, outputs and state, and scales the rest by 1 / (1 - rate).

    State dropout masks `h` where the recurrent product reads it. It never touches an LSTM's `c`
    or the memory that a GRU copies forward, however deep the cell is nested. Integer leaves are
    never dropped. Masks differ by row, leaf, layer, direction and key.

    Training needs `rngs=` at the call; after `.eval()` none is needed.

    Args:
        cell: Any cell, wrapper or stack.
        input_rate, output_rate, state_rate: Probabilities of dropping, in [0, 1). They may be
            traced, and may be assigned later, as for a schedule.
        variational: Keep each mask for the whole sequence rather than draw one for each step.
        state_filter: Chooses TensorFlow's rule for state dropout instead. Given the carry, it
            returns a bool for each leaf or subtree; those leaves are dropped in the outgoing
            carry. The cell then runs step by step, not through its fast engine.
        deterministic: Turns dropout off; `.train()`, `.eval()` and `nnx.view` set it.

    Example:
        >>> cell = jaxrnn.LSTMCell(3, 5, rngs=nnx.Rngs(0))
        >>> layer = jaxrnn.RNN(jaxrnn.DropoutWrapper(cell, output_rate=0.5, state_rate=0.2))
        >>> bool(layer(jnp.ones((2, 9, 3)), rngs=jax.random.key(1)).all())
        False
        >>> layer.eval()
        >>> bool(layer(jnp.ones((2, 9, 3))).all())
        True
    """

    def __init__(
        self,
        cell: Any,
        *,
        input_rate: float | Array = 0.0,
        output_rate: float | Array = 0.0,
        state_rate: float | Array = 0.0,
        variational: bool = False,
        state_filter: Callable[[PyTree], PyTree] | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(cell)
        self.input_rate = input_rate
        self.output_rate = output_rate
        self.state_rate = state_rate
        self.variational = variational
        self.state_filter = state_filter
        self.deterministic = deterministic

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _checked_rate(name, value) if name in _RATES else value)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Serves `nnx.view`.

        Args:
            deterministic: If True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def output_structs(self, inputs: PyTree, context: Context) -> PyTree:
        return self.inner.output_structs(inputs, context)

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        inputs = self._drop("input_rate", inputs, context)
        carry, outputs = self.inner.advance(carry, inputs, self._inner_context(context))
        if self.state_filter is not None and self._dropout("state_rate"):
            chosen = select_leaves(self.state_filter(carry), carry)
            leaves, structure = jax.tree.flatten(carry)
            dropped = self._drop("state_rate", leaves, context)
            carry = structure.unflatten(
                new if pick else old for pick, new, old in zip(chosen, dropped, leaves, strict=True)
            )
        return carry, self._drop("output_rate", outputs, context)

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        if self.state_filter is not None and self._dropout("state_rate"):
            return step_through(self, carry, inputs, context, run, "state_filter acts at each step")
        inputs = self._drop("input_rate", inputs, context)
        carry, outputs = self.inner.advance_sequence(
            carry, inputs, self._inner_context(context), run
        )
        return carry, self._drop("output_rate", outputs, context)

    def _dropout(self, name: str) -> Dropout | None:
        rate = getattr(self, name)
        if self.deterministic or (isinstance(rate, float) and rate == 0):
            return None
        return Dropout(rate, self.variational)

    def _drop(self, name: str, tree: PyTree, context: Context) -> PyTree:
        dropout = self._dropout(name)
        return tree if dropout is None else context.child(name).drop(dropout, tree)

    def _inner_context(self, context: Context) -> Context:
        dropout = self._dropout("state_rate") if self.state_filter is None else None
        requests = context.state_dropouts + (() if dropout is None else (dropout,))
        return dataclasses.replace(context.child("cell"), state_dropouts=requests)

    def _repeats_masks(self) -> bool:
        return (self.variational and any(map(self._dropout, _RATES))) or super()._repeats_masks()


def _checked_rate(name: str, rate: Any) -> Any:
    """A number is part of the module's structure; a JAX array is data, so it may change freely."""
    is_number = isinstance(rate, numbers.Real) or getattr(rate, "shape", None) == ()
    if is_number and (isinstance(rate, jax.core.Tracer) or 0 <= np.asarray(rate) < 1):
        return nnx.data(rate) if isinstance(rate, jax.Array) else nnx.static(float(rate))
    raise ValueError(
        f"{name} must be one number in [0, 1), the probability of dropping, but is {rate!r}. "
        "For TensorFlow's keep_prob pass 1 - keep_prob."
    )
