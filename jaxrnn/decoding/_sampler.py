"""Draws tokens from logits."""

import dataclasses
import numbers

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array, promote


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws tokens as `sampler(key, logits)`; the options apply in the order given.

    Attributes:
        temperature: Divides the logits. 0 is greedy. It may be traced.
        top_k: Keeps only this many of the likeliest tokens.
        top_p: Keeps the fewest likeliest tokens whose probabilities sum to at least this. It may
            be traced.

    Example:
        >>> jaxrnn.Sampler(temperature=0.8, top_p=0.5)(jax.random.key(0), jnp.array([0, 3, 1.0]))
        Array(1, dtype=int32)
    """

    temperature: float | Array = 1.0
    top_k: int | None = None
    top_p: float | Array | None = None

    def __post_init__(self) -> None:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        if not (isinstance(temperature, jax.core.Tracer) or 0 <= temperature < float("inf")):
            raise ValueError(f"temperature must be a finite number from 0 up, not {temperature}.")
        if not (top_k is None or (isinstance(top_k, numbers.Integral) and top_k > 0)):
            raise ValueError(f"top_k must be a positive integer, not {top_k!r}. None keeps all.")
        if not (top_p is None or isinstance(top_p, jax.core.Tracer) or 0 < top_p <= 1):
            raise ValueError(f"top_p must lie in (0, 1], not {top_p}. None keeps all tokens.")

    def __call__(self, key: Array, logits: Array) -> Array:
        logits = logits.astype(promote(logits.dtype, jnp.float32))
        temperature = jnp.asarray(self.temperature, logits.dtype)
        # With the best logit at zero, a tiny temperature cannot overflow it.
        scores = logits - logits.max(-1, keepdims=True)
        scores = jnp.where(scores == 0, 0, scores / temperature)
        if self.top_k is None and self.top_p is None:
            drawn = jax.random.categorical(key, scores)
        else:
            vocabulary = logits.shape[-1]
            scores, tokens = lax.top_k(scores, min(self.top_k or vocabulary, vocabulary))
            rank = jax.random.categorical(key, self._nucleus(scores))
            drawn = jnp.take_along_axis(tokens, rank[..., None], -1)[..., 0]
        return jnp.where(temperature > 0, drawn, logits.argmax(-1)).astype(jnp.int32)

    def _nucleus(self, descending: Array) -> Array:
        if self.top_p is None:
            return descending
        # Summed from the unlikely end, so that rounding drops no token when top_p is 1.
        tail = lax.cumsum(jax.nn.softmax(descending), descending.ndim - 1, reverse=True)
        kept = (tail > 1 - jnp.asarray(self.top_p, tail.dtype)) | (tail == tail[..., :1])
        return jnp.where(kept, descending, -jnp.inf)

    def tree_flatten(self) -> tuple[tuple[object, object], int | None]:
        return (self.temperature, self.top_p), self.top_k

    @classmethod
    def tree_unflatten(cls, top_k: int | None, leaves: tuple[object, object]) -> "Sampler":
        # JAX unflattens with place-holders, which the checks would refuse.
        sampler = object.__new__(cls)
        vars(sampler).update(temperature=leaves[0], top_k=top_k, top_p=leaves[1])
        return sampler
