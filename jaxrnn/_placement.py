"""Moves arrays between devices outside of `jax.jit`, so that gradients find their way back."""

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxrnn._types import Array, PyTree


def is_staging() -> bool:
    """Whether operations are being recorded, as by `jit` or `scan`, rather than run."""
    return isinstance(lax.neg(0), jax.core.Tracer)


def current_sharding(leaf: Array) -> Sharding | None:
    """Where `leaf` has been put, also under an un-jitted `jax.grad`; None if unknown or free."""
    value = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else leaf
    return value.sharding if isinstance(value, jax.Array) and value.committed else None


def move(leaf: Array, destination: Sharding) -> Array:
    # Without `src`, the cotangent would stay at the destination.
    return jax.device_put(leaf, destination, src=current_sharding(leaf))


def replicated(sharding: Sharding) -> Sharding:
    return (
        sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
    )


def colocate(tree: PyTree, like: PyTree) -> PyTree:
    """Brings `tree` to the devices of `like`, so that the two can meet in one operation."""
    there = next(map(current_sharding, jax.tree.leaves(like)), None)

    def bring(leaf: Array) -> Array:
        here = current_sharding(leaf)
        apart = there is not None and here is not None and here.device_set != there.device_set
        return move(leaf, replicated(there)) if apart and there else leaf

    return jax.tree.map(bring, tree)
