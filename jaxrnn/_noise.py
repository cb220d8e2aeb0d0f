"""Dropout masks as a pure function of key, place in the model, element and step.

Every engine can therefore draw the same mask, for one step or for all at once. The bits come
from a counter hash seeded by the key: `jax.random` for each element costs as much as a third of
the recurrence on a CPU, while this fuses into the operation that uses it.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._meshes import varying_axes
from jaxrnn._types import Array, Shape, promote

Path = tuple[int | str, ...]


def salt(path: Path) -> np.uint32:
    """A number that tells one place in a model from the others."""
    return np.uint32(zlib.crc32(repr(path).encode()))


def keep_scale(
    key: Array,
    path: Path,
    rate: float | Array,
    like: Array,
    *,
    step: int | Array,
    time_axis: int | None = None,
) -> Array:
    """Zero with probability `rate`, else 1 / (1 - rate), for each element of one step of `like`.

    With `time_axis`, `step` is a vector, and its axis is inserted there in the result.
    """
    element_seed, step_seed = _seeds(key, path)
    elements = _mix(_element_index(like) + element_seed)
    steps = _mix(jnp.asarray(step).astype(jnp.uint32) + step_seed)
    if time_axis is not None:
        elements = jnp.expand_dims(elements, time_axis)
        steps = lax.broadcast_in_dim(steps, _ones_but(elements, time_axis, steps), (time_axis,))
    uniform = (_mix(elements + steps) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
    rate = lax.stop_gradient(jnp.asarray(rate).astype(promote(like.dtype, jnp.float32)))
    scale = jnp.where(uniform >= rate.astype(jnp.float32), 1 / (1 - rate), 0)
    # A traced rate cannot raise an error, and must not pass unnoticed.
    return scale * jnp.where((rate >= 0) & (rate < 1), 1, jnp.nan).astype(scale.dtype)


def _seeds(key: Array, path: Path) -> tuple[Array, Array]:
    """Two words that depend on every bit of the key and on the path, by a Feistel network."""
    left, right = jnp.uint32(salt(path)), jnp.uint32(0)
    for word in (*jax.random.key_data(key), np.uint32(1), np.uint32(2)):
        left, right = right, left ^ _mix(_mix(right + np.uint32(0x9E3779B9)) ^ word)
    return left, right


def _ones_but(array: Array, axis: int, vector: Array) -> Shape:
    return tuple(vector.shape[0] if i == axis else 1 for i in range(array.ndim))


def _element_index(like: Array) -> Array:
    """Numbers the elements; under `shard_map`, as in the array that the shards make up."""
    size = math.prod(like.shape)
    index = lax.iota(jnp.uint32, size).reshape(like.shape)
    axes = varying_axes(like)
    return index + lax.axis_index(axes).astype(jnp.uint32) * np.uint32(size) if axes else index


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
