"""Where arrays lie, and how they move outside of `jax.jit` so that gradients come back."""

import re
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jaxrnn._types import Array, PyTree

_DEVICE_NAME = re.compile(
    r"(?:/job:localhost/replica:0/task:0)?/?(?:device:)?(cpu|gpu|cuda|tpu)(?::(\d+))?", re.I
)


def as_sharding(placement: Any) -> Sharding:
    if isinstance(placement, NamedSharding) or getattr(placement, "num_devices", None) == 1:
        return placement
    if isinstance(placement, jax.Device):
        return make_single_device_sharding(placement)
    if not isinstance(placement, str):
        raise TypeError(
            f"placement must be a jax.Device, a name such as 'gpu:1' or a NamedSharding, not "
            f"{placement!r}."
        )
    present = {
        f"{device.platform}:{index}": device
        for backend in (None, "cpu")
        for index, device in enumerate(jax.local_devices(backend=backend))
    }
    match = _DEVICE_NAME.fullmatch(placement.strip())
    name = match and f"{match[1].lower().replace('cuda', 'gpu')}:{int(match[2] or 0)}"
    if name not in present:
        raise ValueError(f"There is no device {placement!r}. Choose from {', '.join(present)}.")
    return make_single_device_sharding(present[name])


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
        if here is None or there is None or here.device_set == there.device_set:
            return leaf
        return move(leaf, replicated(there))

    return jax.tree.map(bring, tree)
