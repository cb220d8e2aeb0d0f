"""Chooses and checks the carry that a sequence starts from."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrnn._masking import has_batch_axes
from jaxrnn._types import Array, PyTree, Shape, shapes_of


def starting_carries(
    start: Callable[[], PyTree], given: PyTree, batch_shape: Shape, *, needs_own: bool = False
) -> tuple[PyTree, PyTree]:
    """The first carry, and the cell's own from `start()`. Each stands in if the other is absent."""
    try:
        own = start()
    except NotImplementedError:
        if given is None or needs_own:
            raise
        own = None
    carry, own = own if given is None else given, given if own is None else own
    _check_carry(carry, own, batch_shape)
    return carry, own


def carries_in(carry: PyTree, count: int) -> list[PyTree]:
    """The parts of the carry of a stack or of two directions."""
    if not isinstance(carry, tuple | list) or len(carry) != count:
        raise ValueError(
            f"The carry must be a tuple of {count} carries, one for each cell, layer or direction, "
            f"but has shape {shapes_of(carry)}. Pass a carry that this module made."
        )
    return list(carry)


def _check_carry(given: PyTree, own: PyTree, batch_shape: Shape) -> None:
    """Holds the user's carry to the leaves and batch axes of the cell's own."""
    given_leaves, own_leaves = jax.tree.leaves(given), jax.tree.leaves(own)

    def fits(leaf: Array, model: Array) -> bool:
        if has_batch_axes(model, batch_shape):
            return has_batch_axes(leaf, batch_shape) and jnp.ndim(leaf) == jnp.ndim(model)
        return jnp.shape(leaf) in (jnp.shape(model), (*batch_shape, *jnp.shape(model)))

    if len(given_leaves) != len(own_leaves) or not all(map(fits, given_leaves, own_leaves)):
        raise ValueError(
            f"initial_carry has shape {shapes_of(given)}, but the cell needs {shapes_of(own)} "
            "for these inputs. Make one with cell.initialize_carry."
        )
