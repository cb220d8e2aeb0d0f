"""The operations around the recurrent ones as Keras layers, with their weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from interop._graph import Operation
from interop.writers.keras._target import Keras

# Keras's order of weights, for every kind at once.
_WEIGHTS = (
    *("embeddings", "kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance"),
    *("alpha", "scale", "concat_score_weight"),
)
_SAME_OPTIONS = {
    "masking": "Masking",
    "relu": "ReLU",
    "elu": "ELU",
    "repeat": "RepeatVector",
    "reshape": "Reshape",
    "permute": "Permute",
    "flatten": "Flatten",
    "upsample": "UpSampling1D",
    "dot": "Dot",
}
_NOISES = {"plain": "Dropout", "alpha": "AlphaDropout", "gaussian": "GaussianDropout"}

Made = tuple[str, dict[str, Any]]


def layers_for(keras: Keras, operation: Operation, rank: int) -> list[Any]:
    """The layers that, one after another, do what `operation` does to an input of this rank."""
    options, weights = dict(operation.options), dict(operation.weights)
    before, after = [], []
    activation = options.get("activation")
    if isinstance(activation, Mapping):  # A layer that was given as an activation.
        inner = Operation(name=f"{operation.name}_activation", **activation)
        after, options["activation"] = layers_for(keras, inner, rank), "linear"
    elif activation is not None:
        options["activation"], scale = keras.activation(activation)
        if scale != 1 and not weights:
            before = [lambda x: keras.op("multiply", x, scale)]
        elif scale != 1:
            weights = {name: (array * scale).astype(array.dtype) for name, array in weights.items()}
    class_name, arguments = _class_and_options(operation.kind, options, weights, rank)
    layer = keras.layer(class_name, name=operation.name, **arguments)
    layer.trainable = operation.trainable
    if weights:
        keras.assign(lambda: layer, [weights[name] for name in _WEIGHTS if name in weights])
    return [*before, layer, *after]


def _class_and_options(
    kind: str, options: dict[str, Any], weights: dict[str, np.ndarray], rank: int
) -> Made:
    if kind in _SAME_OPTIONS:
        return _SAME_OPTIONS[kind], options
    if kind in ("dense", "conv"):
        *size, _, width = weights["kernel"].shape
        options["use_bias"] = "bias" in weights
        if kind == "dense":
            return "Dense", options | {"units": width}
        return f"Conv{len(size)}D", options | {"filters": width, "kernel_size": size}
    if kind in ("batch_norm", "layer_norm"):
        options |= {"scale": "gamma" in weights, "center": "beta" in weights}
        if kind == "batch_norm":
            return "BatchNormalization", options
        return "LayerNormalization", {"axis": options.pop("axes"), **options}
    if kind == "embedding":
        rows, width = weights["embeddings"].shape
        return "Embedding", options | {"input_dim": rows, "output_dim": width}
    if kind == "prelu":
        shared = [axis for axis, size in enumerate(weights["alpha"].shape, 1) if size == 1]
        return "PReLU", {"shared_axes": shared or None}
    if kind == "attention":
        arguments = {"use_scale": "scale" in weights, "dropout": options["dropout"]}
        if options["score"] == "additive":
            return "AdditiveAttention", arguments
        return "Attention", arguments | {"score_mode": options["score"]}
    return _WITHOUT_WEIGHTS[kind](options, rank)


def _dropout(options: dict[str, Any], rank: int) -> Made:
    if options["noise"] == "additive":
        return "GaussianNoise", {"stddev": options["rate"]}
    if options["spatial"]:
        return f"SpatialDropout{rank - 2}D", {"rate": options["rate"]}
    shape = {"noise_shape": options["noise_shape"]} if options["noise_shape"] else {}
    return _NOISES[options["noise"]], {"rate": options["rate"], **shape}


def _pool(options: dict[str, Any], rank: int) -> Made:
    return f"{options.pop('reduce').title()}Pooling{len(options['pool_size'])}D", options


def _global_pool(options: dict[str, Any], rank: int) -> Made:
    return f"Global{options.pop('reduce').title()}Pooling{options.pop('rank')}D", options


def _edges(class_name: str, option: str) -> Callable[[dict[str, Any], int], Made]:
    def make(options: dict[str, Any], rank: int) -> Made:
        widths = tuple(map(tuple, options["widths"]))
        return f"{class_name}{len(widths)}D", {option: widths if len(widths) > 1 else widths[0]}

    return make


_WITHOUT_WEIGHTS: dict[str, Callable[[dict[str, Any], int], Made]] = {
    "activation": lambda options, _: ("Activation", options),
    "identity": lambda options, _: ("Activation", {"activation": "linear"}),
    "softmax": lambda options, _: ("Softmax", {"axis": options["axis"]}),
    "merge": lambda options, _: (options["mode"].title(), {}),
    "concatenate": lambda options, _: ("Concatenate", {"axis": options["axis"]}),
    "dropout": _dropout,
    "pool": _pool,
    "global_pool": _global_pool,
    "pad": _edges("ZeroPadding", "padding"),
    "crop": _edges("Cropping", "cropping"),
}
