"""Rewrites Keras 1's layer configs in the words of Keras 2."""

from __future__ import annotations

from typing import Any

_CLASSES = {
    "Convolution1D": "Conv1D",
    "AtrousConvolution1D": "Conv1D",
    "TimeDistributedDense": "Dense",
}
_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
    "dot": "Dot",
}
_OPTIONS = {
    "inner_activation": "recurrent_activation",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "bias": "use_bias",
    "p": "rate",
    "sigma": "stddev",
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "subsample_length": "strides",
    "atrous_rate": "dilation_rate",
    "border_mode": "padding",
    "pool_length": "pool_size",
    "stride": "strides",
    "length": "size",
    "input_dtype": "dtype",
}


def upgrade(class_name: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    config = {
        _OPTIONS.get(key, key): value for key, value in config.items() if not key.endswith("init")
    }
    if class_name == "Embedding":
        config.pop("dropout", None)  # Only in training; Keras 2 dropped the option too.
    elif "output_dim" in config:
        config["units"] = config.pop("output_dim")
    return _CLASSES.get(class_name, class_name), config


def upgrade_merge(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The `Merge` layer, which lasted until Keras 2.1."""
    common = {"name": config["name"]}
    if config.get("mode_type", "raw") != "raw" or config["mode"] not in _MERGES:
        return "Merge", config
    if config["mode"] == "dot":
        return "Dot", {**common, "axes": config["dot_axes"], "normalize": False}
    if config["mode"] == "concat":
        return "Concatenate", {**common, "axis": config["concat_axis"]}
    return _MERGES[config["mode"]], common
