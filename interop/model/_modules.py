"""Flax's own layers for the operations that have weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from interop._graph import Operation
from interop.model._build import as_parameter

# Flax's names for weights, where they differ from Keras's.
NORM_NAMES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "var"}
_ATTRIBUTES = {"embeddings": "embedding", **NORM_NAMES}


class Parameters(nnx.Module):
    """The weights of an operation that Flax has no layer for."""


def build_module(operation: Operation) -> nnx.Module:
    """The module that holds the operation's weights, in eval mode."""
    weights = operation.weights
    module = nnx.eval_shape(lambda: _new_layer(operation, weights, nnx.Rngs(0)))
    for name, array in weights.items():
        _set_weight(module, name, array)
    return module


def fresh_module(operation: Operation, shapes: Mapping[str, Any], rngs: nnx.Rngs) -> nnx.Module:
    """The same with newly drawn weights, given the shape and dtype of each."""
    weights = {name: jax.ShapeDtypeStruct(*described) for name, described in shapes.items()}
    module = _new_layer(operation, weights, rngs)
    if operation.kind not in ("embedding", "dense", "conv"):
        for name, weight in weights.items():
            start = name not in ("alpha", "beta", "moving_mean")
            _set_weight(module, name, np.full(weight.shape, start, weight.dtype))
    return module


def _set_weight(module: nnx.Module, name: str, array: np.ndarray) -> None:
    collection = nnx.BatchStat if name.startswith("moving_") else nnx.Param
    setattr(module, _ATTRIBUTES.get(name, name), collection(as_parameter(array)))


def has_weight(module: nnx.Module, name: str) -> bool:
    return getattr(module, _ATTRIBUTES.get(name, name), None) is not None


def weight_of(module: nnx.Module, name: str) -> np.ndarray:
    """The current value of the weight that Keras calls `name`."""
    return np.asarray(getattr(module, _ATTRIBUTES.get(name, name))[...])


def _new_layer(operation: Operation, weights: Mapping[str, Any], rngs: nnx.Rngs) -> nnx.Module:
    options, first = operation.options, next(iter(weights.values()))
    shape = first.shape
    common: dict[str, Any] = {
        "param_dtype": jax.dtypes.canonicalize_dtype(first.dtype),
        "rngs": rngs,
    }
    if operation.kind == "embedding":
        return nnx.Embed(*shape, **common)
    if operation.kind == "dense":
        return nnx.Linear(*shape, use_bias="bias" in weights, **common)
    if operation.kind == "conv":
        return nnx.Conv(
            shape[-2] * options["groups"],
            shape[-1],
            shape[:-2],
            tuple(options["strides"]),
            padding=options["padding"].upper(),
            kernel_dilation=tuple(options["dilation_rate"]),
            feature_group_count=options["groups"],
            use_bias="bias" in weights,
            **common,
        )
    if operation.kind not in ("batch_norm", "layer_norm"):
        return Parameters()
    common |= {"use_scale": "gamma" in weights, "use_bias": "beta" in weights}
    common |= {"epsilon": options["epsilon"], "use_fast_variance": False}
    if operation.kind == "batch_norm":
        common |= {"axis": options["axis"], "momentum": options["momentum"]}
        return nnx.BatchNorm(*shape, use_running_average=True, **common)
    axes = tuple(options["axes"])
    return nnx.LayerNorm(math.prod(shape), reduction_axes=axes, feature_axes=axes, **common)
