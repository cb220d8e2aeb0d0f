"""Gives Flax's cells and users' own cells the protocol of `Cell`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._context import Context, rescale
from jaxrnn._types import PyTree, is_inexact, shapes_of
from jaxrnn.cells._base import Cell


def adapt(cell: Any) -> Cell:
    """`cell` as a `Cell`. A subclass that overrides a public method is run through that method."""
    kind = type(cell)
    if isinstance(cell, Cell) and (
        kind.__call__ is Cell.__call__ and kind.initialize_carry is Cell.initialize_carry
    ):
        return cell
    if not (callable(cell) and hasattr(cell, "num_feature_axes")):
        raise TypeError(
            f"{kind.__name__} is not a cell: it needs __call__(carry, inputs), initialize_carry "
            "and num_feature_axes. Pass a cell such as jaxrnn.LSTMCell, not a layer."
        )
    return ForeignCell(cell)


class ForeignCell(Cell):
    """Passes `constants`, `rngs` and `step` to a cell only where its signature takes them."""

    def __init__(self, cell: Any) -> None:
        self.cell = cell

    @property
    def num_feature_axes(self) -> Any:
        return self.cell.num_feature_axes

    @property
    def label(self) -> str:
        return type(self.cell).__name__

    @property
    def compilable(self) -> bool:
        # A cache could not see changes to the attributes of a plain Python object.
        return isinstance(self.cell, nnx.Module) and getattr(self.cell, "compilable", True)

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        initialize = getattr(self.cell, "initialize_carry", None)
        if initialize is None:
            raise NotImplementedError(
                f"{type(self.cell).__name__} has no initialize_carry. Add one, or pass "
                "initial_carry= and no resets."
            )
        options = {}
        if _takes(initialize, "rngs"):
            # Flax's cells ask for a stream even to make zeros.
            key = context.child("carry").own_key()
            options["rngs"] = nnx.Rngs(0 if key is None else key)
        if context.constants is not None and _takes(initialize, "constants"):
            options["constants"] = context.constants
        return initialize(inputs.shape if hasattr(inputs, "shape") else inputs, **options)

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        cell, options = self.cell, {}
        if context.constants is not None and _takes(cell.__call__, "constants"):
            options["constants"] = context.constants
        counts_steps = "step" in inspect.signature(cell.__call__).parameters
        if counts_steps:
            options["step"] = context.step
        if _takes(cell.__call__, "rngs") and (key := context.own_key()) is not None:
            step_key = jax.random.fold_in(key, context.step)
            options["rngs"] = key if counts_steps else nnx.Rngs(step_key)
        if context.state_dropouts:
            cell, carry = _drop_state(cell, carry, context)
        carry, outputs = cell(carry, inputs, **options)
        return carry, outputs


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _drop_state(cell: Any, carry: PyTree, context: Context) -> tuple[Any, PyTree]:
    """Applies state dropout where the cell reads its carry, never to what it copies forward."""
    if isinstance(cell, nnx.GRUCell | nnx.SimpleCell):
        product, cell = cell.dense_h, copy.copy(cell)
        scale = context.state_scale(carry)
        object.__setattr__(cell, "dense_h", lambda h: product(rescale(h, scale)))
        return cell, carry
    leaves, structure = jax.tree.flatten(carry)
    for index, droppable in enumerate(_droppable(cell, carry)):
        if droppable:
            leaf = jnp.asarray(leaves[index])
            leaves[index] = rescale(leaf, context.child(index).state_scale(leaf))
    return cell, structure.unflatten(leaves)


def _droppable(cell: Any, carry: PyTree) -> list[bool]:
    if hasattr(cell, "droppable_state"):
        return select_leaves(cell.droppable_state(carry), carry)
    if isinstance(cell, nnx.LSTMCell | nnx.OptimizedLSTMCell):
        return [False, True]
    inexact = select_leaves(True, carry)
    if sum(inexact) > 1 or isinstance(cell, Cell):
        raise ValueError(
            f"State dropout cannot tell which parts of {type(cell).__name__}'s carry "
            f"{shapes_of(carry)} are memory that must be kept. Pass state_filter= to the "
            "DropoutWrapper, or give the cell a method droppable_state(carry)."
        )
    return inexact


def select_leaves(chosen: PyTree, carry: PyTree) -> list[bool]:
    """For each leaf of `carry`, whether it is floating-point and the prefix `chosen` picks it."""
    picks = jax.tree.leaves(chosen)
    leaves = jax.tree.leaves(carry)
    if len(picks) != len(leaves):  # Otherwise a bare tuple may stand for an LSTMState.
        try:
            picks = jax.tree.leaves(jax.tree.broadcast(chosen, carry))
        except ValueError as error:
            raise ValueError(
                f"The state filter returned {chosen}, which does not fit the carry "
                f"{shapes_of(carry)}. Return one bool for each leaf or for each subtree."
            ) from error
    return [bool(pick) and is_inexact(leaf) for pick, leaf in zip(picks, leaves, strict=True)]
