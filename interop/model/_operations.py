"""Runs the operations around the recurrent layers.

Each function gives an array, or a `Value` where the operation makes a mask of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from interop._graph import FUNCTIONS, python_index
from interop.model import _merges
from interop.model._call import Call, Value
from jaxrnn import activations

_SELU_FLOOR = -1.7580993408473766  # The limit of selu at minus infinity.


def _activate(x: jax.Array, activation: str | Mapping[str, Any]) -> jax.Array:
    if isinstance(activation, str):
        return activations.get(activation)(x)
    return _ACTIVATION_LAYERS[activation["kind"]](x, **activation["options"])


def _relu(x: jax.Array, max_value: float | None, negative_slope: float, threshold: float) -> Any:
    capped = x if max_value is None else jnp.minimum(x, max_value)
    return jnp.where(x > threshold, capped, negative_slope * (x - threshold))


_ACTIVATION_LAYERS: dict[str, Callable[..., jax.Array]] = {"relu": _relu, "elu": jax.nn.elu}


def _linear(call: Call) -> jax.Array:
    width = call.module.in_features
    if call.x.shape[-1] != width:
        raise ValueError(
            f"The layer {call.name!r} takes {width} features and got an array of shape "
            f"{call.x.shape}. Check the shapes of the model's inputs."
        )
    return _activate(call.module(call.x), call.options["activation"])


def _embedding(call: Call) -> Value:
    given, size = call.inputs[0].array, call.module.num_embeddings
    ids = given.astype(jnp.int32)
    outside = (ids < 0) | (ids >= size)
    if not isinstance(outside, jax.core.Tracer) and outside.any():
        raise ValueError(
            f"The embedding {call.name!r} takes ids from 0 to {size - 1} and got "
            f"{ids[outside][0]}. Use the vocabulary that the model was trained with."
        )
    # A negative id would count from the end. One that is too large gives NaN, which shows.
    vectors = call.module(jnp.where(outside, size, ids))
    return Value(vectors, given != 0 if call.options["mask_zero"] else None)


def _masking(call: Call) -> Value:
    kept = (call.x != call.options["mask_value"]).any(-1)
    return Value(jnp.where(kept[..., None], call.x, 0), kept)


def _batch_norm(call: Call) -> jax.Array:
    frozen = None if call.trainable and not call.pinned else not (call.trainable and call.training)
    mask = None if call.mask is None else jnp.broadcast_to(call.mask[..., None], call.x.shape)
    return call.module(call.x, use_running_average=frozen, mask=mask)


def _layer_norm(call: Call) -> jax.Array:
    if call.module is not None:
        return call.module(call.x)
    axes, epsilon = tuple(call.options["axes"]), call.options["epsilon"]
    return (call.x - call.x.mean(axes, keepdims=True)) * jax.lax.rsqrt(
        call.x.var(axes, keepdims=True) + epsilon
    )


def _softmax(call: Call) -> jax.Array:
    axis = call.options["axis"]
    axis = tuple(axis) if isinstance(axis, list) else axis
    if call.mask is None:
        return jax.nn.softmax(call.x, axis)
    shares = jax.nn.softmax(jnp.where(call.mask, call.x, _merges.lowest(call.x)), axis)
    return jnp.where(call.mask, shares, 0) if call.options["zero_masked"] else shares


def _dropout(call: Call) -> jax.Array:
    x, options = call.x, call.options
    rate, noise = options["rate"], options["noise"]
    if not call.training or rate <= 0:
        return x
    key = call.needed_key()
    if noise == "additive":
        return x + rate * jax.random.normal(key, x.shape, x.dtype)
    if noise == "gaussian":
        return x * (1 + math.sqrt(rate / (1 - rate)) * jax.random.normal(key, x.shape, x.dtype))
    shape = options["noise_shape"] or []
    shape = [1] * (x.ndim - len(shape)) + shape if shape else []
    shared = [axis for axis, size in enumerate(shape) if size == 1]
    shared = list(range(1, x.ndim - 1)) if options["spatial"] else shared
    dropout = nnx.Dropout(rate, broadcast_dims=tuple(shared), deterministic=False)
    if noise == "plain":
        return dropout(x, rngs=key)
    kept = dropout(jnp.ones_like(x), rngs=key) != 0
    scale = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
    return scale * (jnp.where(kept, x, _SELU_FLOOR) - _SELU_FLOOR * rate)


def _pool(call: Call) -> jax.Array:
    options = call.options
    window = tuple(options["pool_size"]), tuple(options["strides"]), options["padding"].upper()
    if options["reduce"] == "max":
        return nnx.max_pool(call.x, *window)
    return nnx.avg_pool(call.x, *window, count_include_pad=False)


def _global_pool(call: Call) -> jax.Array:
    axes, keepdims = tuple(range(1, 1 + call.options["rank"])), call.options["keepdims"]
    if call.options["reduce"] == "max":  # Keras's maximum looks at masked steps too.
        return call.x.max(axes, keepdims=keepdims)
    where = None if call.mask is None or len(axes) > 1 else call.mask[..., None]
    return call.x.mean(axes, keepdims=keepdims, where=where)


def _reshape(call: Call, target: list[int]) -> jax.Array:
    array = call.inputs[0].array
    size, known = math.prod(array.shape[1:]), math.prod(n for n in target if n != -1)
    # Worked out here, since -1 is ambiguous in an empty batch.
    return array.reshape(array.shape[0], *(size // known if n == -1 else n for n in target))


def _crop(call: Call) -> jax.Array:
    spans = (slice(before, -after or None) for before, after in call.options["widths"])
    return call.x[(slice(None), *spans)]


def _function(call: Call) -> jax.Array:
    name, arrays = call.options["function"], (value.array for value in call.inputs)
    if name not in FUNCTIONS:  # The name comes from a file, and jax.numpy can also write files.
        raise ValueError(f"{call.name!r} calls the unknown function {name!r}. Upgrade jaxrnn.")
    operands = [
        next(arrays) if one is None else jnp.asarray(one) if isinstance(one, list) else one
        for one in call.options["operands"]
    ]
    keywords = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in call.options["keywords"].items()
    }
    if name in _SPECIAL_FUNCTIONS:
        return _SPECIAL_FUNCTIONS[name](*operands, **keywords)
    if name in ("concatenate", "stack"):
        return getattr(jnp, name)(operands, **keywords)
    return getattr(jnp, name)(*operands, **keywords)


def _cast(x: jax.Array, dtype: str | None = None) -> jax.Array:
    return x.astype(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype or x.dtype)))


def _broadcast_to(x: jax.Array, shape: tuple[int | None, ...]) -> jax.Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [mine if n is None else n for n, mine in zip(shape, own, strict=True)]
    )


def _gather(x: jax.Array, indices: jax.Array, axis: int | None = None, batch_dims: int = 0) -> Any:
    axis = batch_dims if axis is None else axis % x.ndim
    if not batch_dims:
        return jnp.take(x, indices, axis)
    return jax.vmap(lambda row, own: _gather(row, own, axis - 1, batch_dims - 1))(x, indices)


def _where_rows(condition: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(x))), x, y)


_SPECIAL_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "softmax": jax.nn.softmax,
    "cast": _cast,
    "convert_to_tensor": _cast,
    "reshape": lambda x, newshape: x.reshape(newshape),
    "broadcast_to": _broadcast_to,
    "get_item": lambda x, key: x[python_index(key)],
    "gather": _gather,
    "where_rows": _where_rows,
    "typed_mean": lambda x, **keywords: jnp.mean(x, **keywords).astype(x.dtype),
}

OPERATIONS: dict[str, Callable[[Call], jax.Array | Value]] = {
    "dense": _linear,
    "conv": _linear,
    "embedding": _embedding,
    "masking": _masking,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "activation": lambda call: _activate(call.x, call.options["activation"]),
    "relu": lambda call: _relu(call.x, **call.options),
    "elu": lambda call: jax.nn.elu(call.x, **call.options),
    "prelu": lambda call: jnp.where(call.x > 0, call.x, call.module.alpha[...][None] * call.x),
    "softmax": _softmax,
    "dropout": _dropout,
    "pool": _pool,
    "global_pool": _global_pool,
    "merge": _merges.merge,
    "concatenate": _merges.concatenate,
    "dot": _merges.dot,
    "attention": _merges.attention,
    "repeat": lambda call: jnp.repeat(call.x[:, None], call.options["n"], axis=1),
    "reshape": lambda call: _reshape(call, call.options["target_shape"]),
    "flatten": lambda call: _reshape(call, [-1]),
    "permute": lambda call: call.inputs[0].array.transpose(0, *call.options["dims"]),
    "pad": lambda call: jnp.pad(call.x, [(0, 0), *call.options["widths"], (0, 0)]),
    "crop": _crop,
    "upsample": lambda call: jnp.repeat(call.x, call.options["size"], axis=1),
    "identity": lambda call: call.inputs[0].array,
    "function": _function,
}
