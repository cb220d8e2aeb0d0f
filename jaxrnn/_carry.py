"""Checks the carry that a sequence starts from."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxrnn._masking import has_batch_axes
from jaxrnn._types import Array, PyTree, Shape, shapes_of


def check_carry(given: PyTree, own: PyTree, batch_shape: Shape) -> None:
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
