"""Checks at the border between a batch and the callbacks that see one example of it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._loop_types import in_container_of
from jaxrnn._masking import has_batch_axes, place_like_batch
from jaxrnn._types import Array, PyTree, shapes_of


def as_batch(name: str, tree: PyTree, batch: int) -> PyTree:
    """`tree` with a leading batch axis on every leaf; a scalar stands for all examples."""

    def spread(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        if leaf.ndim and not has_batch_axes(leaf, (batch,)):
            raise ValueError(
                f"{name} has shape {shapes_of(tree)}, but each leaf must be a scalar or have a "
                f"leading batch axis of size {batch}. Broadcast a value that all examples start "
                "from, and close over one that they only read."
            )
        return leaf if leaf.ndim else lax.broadcast(leaf, (batch,))

    return jax.tree.map(spread, tree)


def placed_alike(batch: PyTree) -> PyTree:
    """Shards the batch axis of every leaf if that of one is, as `vmap` requires."""
    for leaf in jax.tree.leaves(batch):
        batch = place_like_batch(batch, leaf, leaf.shape[:1])
    return batch


def returning_pair(name: str, fn: Callable[..., PyTree]) -> Callable[..., tuple[PyTree, PyTree]]:
    """`fn(carry, ...) -> (carry, outputs)`, held to that form and to the carry's shapes."""

    def checked(carry: PyTree, *rest: PyTree) -> tuple[PyTree, PyTree]:
        result = fn(carry, *rest)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{name} must return a pair (carry, outputs), but returned {shapes_of(result)}. "
                "The outputs may be None."
            )
        if _dict_keys(result[0]) != _dict_keys(carry):
            raise ValueError(
                f"{name} was given the carry {shapes_of(carry)} and returned "
                f"{shapes_of(result[0])}. Return the same keys."
            )
        return in_container_of(carry, result[0]), result[1]

    return checked


def _dict_keys(tree: PyTree) -> list[object]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [entry for path in paths for entry in path if isinstance(entry, jax.tree_util.DictKey)]
