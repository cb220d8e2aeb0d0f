"""Runs the operations that join several tensors, and their masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from flax import nnx

from interop._graph import MASKED_SCORE
from interop.model._call import Call, Value, floats

_PAIRWISE: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": jnp.add,
    "average": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
}


def lowest(scores: jax.Array) -> float:
    """The score that Keras gives a masked position before a softmax."""
    return -65504.0 if scores.dtype == jnp.float16 else MASKED_SCORE


def combine(mode: str, arrays: Sequence[jax.Array]) -> jax.Array:
    total = reduce(_PAIRWISE[mode], arrays)
    return total / len(arrays) if mode == "average" else total


def merge(call: Call) -> Value:
    mode, masks = call.options["mode"], [value.mask for value in call.inputs]
    rank = max(value.array.ndim for value in call.inputs)
    # An input of lower rank gains axes after the batch.
    arrays = [
        jnp.expand_dims(floats(array), range(1, 1 + rank - array.ndim)) for array, _ in call.inputs
    ]
    present = [mask for mask in masks if mask is not None]
    if not present:
        return Value(combine(mode, arrays))
    if call.options["mask_rule"] == "all":
        return Value(combine(mode, arrays), reduce(jnp.logical_and, present))
    mask = reduce(jnp.logical_or, present) if len(present) == len(masks) else None
    # Keras loses the mask of an input that it gives more axes.
    values = [
        Value(array, value.mask if array.ndim == value.array.ndim else None)
        for array, value in zip(arrays, call.inputs, strict=True)
    ]
    if mode == "multiply":
        product = combine(mode, [_where(value, 1) for value in values])
        complete = all(value.mask is not None for value in values)
        return Value(_where(Value(product, mask if complete else None), 0), mask)
    if mode in ("maximum", "minimum"):
        return Value(reduce(lambda a, b: _extreme(mode, a, b), values).array, mask)
    return Value(combine(mode, arrays), mask)


def _where(value: Value, otherwise: jax.Array | int) -> jax.Array:
    array, mask = value
    return array if mask is None else jnp.where(mask[..., None], array, otherwise)


def _extreme(mode: str, left: Value, right: Value) -> Value:
    """A masked value gives way to the other one; where both are masked, the left one stays."""
    second = _where(right, left.array)
    mask = None if left.mask is None or right.mask is None else left.mask | right.mask
    return Value(combine(mode, [_where(left, second), second]), mask)


def concatenate(call: Call) -> Value:
    axis = call.options["axis"]
    joined = jnp.concatenate([floats(value.array) for value in call.inputs], axis)
    if all(value.mask is None for value in call.inputs):
        return Value(joined)
    masks = []
    for array, mask in call.inputs:
        mask = jnp.ones(array.shape[:-1], bool) if mask is None else mask
        mask = mask[..., None] if mask.ndim < array.ndim else mask
        masks.append(jnp.broadcast_to(mask, array.shape))
    whole = jnp.concatenate(masks, axis)
    return Value(joined, whole.all(-1) if call.options["mask_rule"] == "all" else whole.any(-1))


def dot(call: Call) -> jax.Array:
    arrays = [floats(value.array) for value in call.inputs]
    axes = [axis % array.ndim for axis, array in zip(call.options["axes"], arrays, strict=True)]
    if call.options["normalize"]:
        arrays = [
            array * jax.lax.rsqrt(jnp.maximum(jnp.square(array).sum(axis, keepdims=True), 1e-12))
            for array, axis in zip(arrays, axes, strict=True)
        ]
    product = jax.vmap(lambda a, b: jnp.tensordot(a, b, (axes[0] - 1, axes[1] - 1)))(*arrays)
    return product[:, None] if product.ndim == 1 else product


def attention(call: Call) -> Value:
    """Keras's `Attention` and `AdditiveAttention` of [query, value] or [query, value, key]."""
    query, value, key = (floats(one.array) for one in (*call.inputs[:2], call.inputs[-1]))
    options, module = call.options, call.module
    scale = module.scale[...] if hasattr(module, "scale") else 1.0
    if options["score"] == "dot":
        scores = scale * (query @ key.mT)
    else:
        sums = query[..., None, :] + key[..., None, :, :]
        if options["score"] == "additive":
            scores = (scale * jnp.tanh(sums)).sum(-1)
        else:
            scores = module.concat_score_weight[...] * jnp.tanh(scale * sums).sum(-1)
    seen = jnp.ones(scores.shape, bool)
    if (value_mask := call.inputs[1].mask) is not None:
        seen &= value_mask[..., None, :]
    if options.get("causal"):
        seen = jnp.tril(seen)
    weights = jax.nn.softmax(jnp.where(seen, scores, lowest(scores)))
    if options["zero_masked"]:
        weights = jnp.where(seen, weights, 0)
    if call.training and options["dropout"]:
        dropout = nnx.Dropout(options["dropout"], deterministic=False)
        weights = dropout(weights, rngs=call.needed_key())
    return Value(_where(Value(weights @ value, call.mask), 0), call.mask)
