"""Type aliases, and rules about the types of arrays, shared by the whole package."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Array = jax.Array
PyTree = Any
Shape = tuple[int, ...]
Randomness = jax.Array | nnx.Rngs | nnx.RngStream
Engine = Literal["auto", "reference", "scan", "fused"]


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that is part of the pytree's structure rather than a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


def promote(*dtypes: Any) -> np.dtype:
    """The dtype that holds all of `dtypes`, also where the user asks for strict promotion."""
    return jax.dtypes.canonicalize_dtype(_promoted(*dtypes))


@functools.cache
def _promoted(*dtypes: Any) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.dtype(functools.reduce(jnp.promote_types, dtypes))


def cast(value: Any, dtype: np.dtype) -> Array:
    """`value` as an array of `dtype`, at no cost where it is one already."""
    if isinstance(value, jax.Array) and value.dtype == dtype and not jax.typeof(value).weak_type:
        return value
    return jnp.asarray(value).astype(dtype)


def in_common_dtype(*arrays: Array) -> list[Array]:
    dtype = promote(*(array.dtype for array in arrays))
    return [array.astype(dtype) for array in arrays]


def is_inexact(leaf: Any) -> bool:
    """Takes an array, a Python number or the type of either."""
    return jnp.issubdtype((leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)).dtype, jnp.inexact)


def is_static(*sizes: Any) -> bool:
    """Whether no size is a symbolic dimension of `jax.export`."""
    return not any(jax.export.is_symbolic_dim(size) for size in sizes)


def shapes_of(tree: PyTree) -> str:
    """A pytree with its leaves' shapes, for error messages."""
    return str(jax.tree.map(jnp.shape, tree))


def structs_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)
