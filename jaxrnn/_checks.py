"""Checks of arguments that several entry points take."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype


def checked_size(name: str, size: int) -> int:
    if not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"{name} must be a positive integer, not {size!r}.")
    return int(size)


def checked_dtype(name: str, dtype: Dtype) -> Dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{name} must be a floating-point type such as float32, not {dtype}.")
    return jnp.dtype(dtype)


def checked_max_steps(max_steps: Any) -> int:
    if isinstance(max_steps, bool) or not isinstance(max_steps, numbers.Integral) or max_steps < 0:
        raise ValueError(
            f"max_steps must be a Python integer of at least 0, not {max_steps!r}: it fixes the "
            "size of the results. Under jax.jit, make it a static argument."
        )
    return int(max_steps)


def as_array(values: Any) -> Any:
    """Known values stay in NumPy, where they can be checked even under `jax.jit`."""
    if isinstance(values, jax.Array):
        return values
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    return jnp.asarray(values) if traced else np.asarray(values)


def known_parts(array: Any) -> list[np.ndarray]:
    """The values that this process can see."""
    if isinstance(array, jax.core.Tracer):
        return []
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return [np.asarray(shard.data) for shard in array.addressable_shards]
    return [np.asarray(array)]
