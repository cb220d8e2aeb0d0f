"""How well a query matches each position of a memory.

A score module has `query_features` and `memory_features`, a method `keys(memory)` for the work
that is done once, and `__call__(query, keys) -> scores`.
"""

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, PrecisionLike

from jaxrnn._checks import checked_dtype, checked_size
from jaxrnn._meshes import with_whole_features
from jaxrnn._module import Module
from jaxrnn._types import Array, Shape, in_common_dtype, promote


class _Score(Module):
    memory_kernel: nnx.Param

    def __init__(
        self,
        query_features: int,
        memory_features: int,
        dtype: Dtype | None,
        param_dtype: Dtype,
        precision: PrecisionLike,
    ) -> None:
        self.query_features = checked_size("query_features", query_features)
        self.memory_features = checked_size("memory_features", memory_features)
        self.dtype = None if dtype is None else checked_dtype("dtype", dtype)
        self.param_dtype = checked_dtype("param_dtype", param_dtype)
        self.precision = precision

    def keys(self, memory: Array) -> Array:
        return product(self, "...m,mk->...k", memory, self.memory_kernel[...])


def new_kernel(rngs: nnx.Rngs, shape: Shape, dtype: Dtype) -> nnx.Param:
    return nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), shape, dtype))


def product(attention: object, subscripts: str, left: Array, right: Array) -> Array:
    """An einsum in the dtype and precision that a score module asks for, if it does."""
    dtype = promote(getattr(attention, "dtype", None) or promote(left.dtype, right.dtype))
    precision = getattr(attention, "precision", None)
    left = with_whole_features(left)
    return jnp.einsum(subscripts, left.astype(dtype), right.astype(dtype), precision=precision)


class LuongAttention(_Score):
    """The multiplicative score of Luong, Pham and Manning (2015), which they call "general".

        score[s] = query . (memory[s] @ W)

    Args:
        query_features: Width of the wrapped cell's output.
        memory_features: Width of one position of the memory.
        dtype, param_dtype, precision: As for the cells. The `AttentionWrapper` follows them.
        rngs: Draws the initial weights; the module does not keep it.

    Example:
        >>> attention = jaxrnn.LuongAttention(5, 4, rngs=nnx.Rngs(0))
        >>> attention(jnp.ones((2, 5)), attention.keys(jnp.ones((2, 9, 4)))).shape
        (2, 9)
    """

    def __init__(
        self,
        query_features: int,
        memory_features: int,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(query_features, memory_features, dtype, param_dtype, precision)
        self.memory_kernel = new_kernel(rngs, (memory_features, query_features), self.param_dtype)

    def __call__(self, query: Array, keys: Array) -> Array:
        return product(self, "...k,...sk->...s", query, keys)


class BahdanauAttention(_Score):
    """The additive score of Bahdanau, Cho and Bengio (2015).

        score[s] = v . tanh(query @ U + memory[s] @ W + b)

    Args:
        query_features: Width of the wrapped cell's output.
        memory_features: Width of one position of the memory.
        hidden_features: Width of `v`.
        dtype, param_dtype, precision: As for the cells. The `AttentionWrapper` follows them.
        rngs: Draws the initial weights; the module does not keep it.

    Example:
        >>> attention = jaxrnn.BahdanauAttention(5, 4, 3, rngs=nnx.Rngs(0))
        >>> attention(jnp.ones((2, 5)), attention.keys(jnp.ones((2, 9, 4)))).shape
        (2, 9)
    """

    def __init__(
        self,
        query_features: int,
        memory_features: int,
        hidden_features: int,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(query_features, memory_features, dtype, param_dtype, precision)
        self.hidden_features = checked_size("hidden_features", hidden_features)
        self.memory_kernel = new_kernel(rngs, (memory_features, hidden_features), self.param_dtype)
        self.query_kernel = new_kernel(rngs, (query_features, hidden_features), self.param_dtype)
        self.bias = nnx.Param(jnp.zeros(hidden_features, self.param_dtype))
        self.score_kernel = new_kernel(rngs, (hidden_features, 1), self.param_dtype)

    def keys(self, memory: Array) -> Array:
        keys = super().keys(memory)
        return keys + jnp.broadcast_to(self.bias[...].astype(keys.dtype), keys.shape)

    def __call__(self, query: Array, keys: Array) -> Array:
        query = product(self, "...q,qk->...k", query, self.query_kernel[...])
        hidden = jnp.tanh(jnp.add(*in_common_dtype(keys, query[..., None, :])))
        return product(self, "...sk,k->...s", hidden, self.score_kernel[...][:, 0])
