"""Describes the Flax layers that a user's model calls around its recurrent ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from flax import nnx

from interop._errors import UnsupportedError
from interop._graph import Operation
from interop.describe._tracing import Call
from interop.model._modules import NORM_NAMES, has_weight, weight_of


def operation_of(call: Call) -> Operation:
    layer, name = call.layer, call.name
    options: dict[str, Any]
    if type(layer) is nnx.Embed and call.method == "attend":
        weights = {"kernel": np.asarray(layer.embedding[...]).T}
        options = {"activation": "linear"}
        return Operation(name=f"{name}.attend", kind="dense", options=options, weights=weights)
    names: tuple[str, ...] = ("kernel", "bias")
    if type(layer) is nnx.Embed:
        kind, options, names = "embedding", {"mask_zero": False}, ("embeddings",)
    elif type(layer) is nnx.Linear:
        kind, options = "dense", {"activation": "linear"}
    elif type(layer) is nnx.Conv:
        kind, options = "conv", _conv_options(name, layer)
    else:
        kind, options = _norm_options(name, layer)
        names = tuple(NORM_NAMES)
    weights = {one: weight_of(layer, one) for one in names if has_weight(layer, one)}
    return Operation(name=name, kind=kind, options=options, weights=weights)


def _conv_options(name: str, layer: Any) -> dict[str, Any]:
    strides, dilation, spread = (
        np.ravel(value or 1).tolist()
        for value in (layer.strides, layer.kernel_dilation, layer.input_dilation)
    )
    usual = layer.kernel.ndim == 3 and layer.mask is None and spread == [1]
    if not usual or layer.padding not in ("SAME", "VALID", "CAUSAL"):
        raise UnsupportedError(f"{name!r} is not a plain SAME, VALID or CAUSAL 1-D convolution.")
    return {
        "strides": strides,
        "dilation_rate": dilation,
        "padding": layer.padding.lower(),
        "groups": layer.feature_group_count,
        "activation": "linear",
    }


def _norm_options(name: str, layer: Any) -> tuple[str, dict[str, Any]]:
    if type(layer) is nnx.BatchNorm:
        options = {"axis": layer.axis, "epsilon": layer.epsilon, "momentum": layer.momentum}
        return "batch_norm", options
    if {layer.reduction_axes, layer.feature_axes} - {-1, (-1,)}:
        raise UnsupportedError(f"{name!r} normalises over other axes than the last.")
    return "layer_norm", {"axes": [-1], "epsilon": layer.epsilon}
