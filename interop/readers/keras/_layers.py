"""Keras's layers around the recurrent ones, as neutral operations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from interop._errors import UnsupportedError
from interop.readers.keras._config import Options, activation_name, is_from_keras
from interop.readers.keras._plan import Slot


class Translation(NamedTuple):
    kind: str
    options: Mapping[str, Any] = {}
    slots: Sequence[Slot] = ()
    keeps_mask: bool = False


def activation(config: Options, key: str = "activation") -> Any:
    """The activation option, which may hold a layer in place of a name."""
    value = config[key]
    if not isinstance(value, Mapping) or value.get("class_name") not in _ACTIVATION_LAYERS:
        return activation_name(value, config.writer)
    if not is_from_keras(value):
        raise UnsupportedError("its activation is a custom layer")
    inner = Options(value["config"], config.writer)
    translation = LAYERS[value["class_name"]](inner)
    inner.finish()
    return {"kind": translation.kind, "options": translation.options}


def _each(value: Any, rank: int) -> list[int]:
    return list(value) if isinstance(value, list) else [value] * rank


def _bias(config: Options, size: int) -> list[Slot]:
    return [Slot("bias", (size,))] if config.get("use_bias", True) else []


def _dense(config: Options) -> Translation:
    units = config["units"]
    slots = [Slot("kernel", (None, units)), *_bias(config, units)]
    return Translation("dense", {"activation": activation(config)}, slots, keeps_mask=True)


def _embedding(config: Options) -> Translation:
    slots = [Slot("embeddings", (config["input_dim"], config["output_dim"]))]
    return Translation("embedding", {"mask_zero": bool(config.get("mask_zero"))}, slots)


def _conv(config: Options, rank: int) -> Translation:
    config.expect("data_format", "channels_last")
    config.expect("padding", "valid", "same", "causal")
    filters, size = config["filters"], _each(config["kernel_size"], rank)
    options = {
        "strides": _each(config["strides"], rank),
        "dilation_rate": _each(config.get("dilation_rate", 1), rank),
        "padding": config["padding"],
        "groups": config.get("groups", 1),
        "activation": activation(config),
    }
    # Keras 1 ran a Conv1D as a 2-D convolution of width 1.
    width = (1,) if config.writer.dialect == "keras1" else ()
    slots = [Slot("kernel", (*size, *width, None, filters)), *_bias(config, filters)]
    return Translation("conv", options, slots)


def _scale_and_centre(config: Options, shape: tuple[None] | None) -> list[Slot]:
    present = {"gamma": config.get("scale", True), "beta": config.get("center", True)}
    return [Slot(name, shape) for name, used in present.items() if used]


def _batch_norm(config: Options) -> Translation:
    config.ignore("renorm_momentum")
    axes = _each(config["axis"], 1)
    if len(axes) != 1:
        raise UnsupportedError(f"it normalises over several axes, {axes}")
    options = {"axis": axes[0], "epsilon": config["epsilon"], "momentum": config["momentum"]}
    moving = [Slot(name, (None,), trainable=False) for name in ("moving_mean", "moving_variance")]
    slots = [*_scale_and_centre(config, (None,)), *moving]
    return Translation("batch_norm", options, slots, keeps_mask=True)


def _layer_norm(config: Options) -> Translation:
    options = {"axes": _each(config["axis"], 1), "epsilon": config["epsilon"]}
    return Translation("layer_norm", options, _scale_and_centre(config, None), keeps_mask=True)


def _relu(config: Options) -> Translation:
    options = {key: config.get(key) or 0.0 for key in ("negative_slope", "threshold")}
    return Translation("relu", {**options, "max_value": config["max_value"]}, keeps_mask=True)


def _leaky_relu(config: Options) -> Translation:
    slope = config["alpha" if "alpha" in config.config else "negative_slope"]
    options = {"negative_slope": slope, "threshold": 0.0, "max_value": None}
    return Translation("relu", options, keeps_mask=True)


def _thresholded_relu(config: Options) -> Translation:
    options = {"negative_slope": 0.0, "threshold": config["theta"], "max_value": None}
    return Translation("relu", options, keeps_mask=True)


def _prelu(config: Options) -> Translation:
    config.ignore("shared_axes")  # The weight's shape says the same.
    return Translation("prelu", {}, [Slot("alpha", None)], keeps_mask=True)


def _softmax(config: Options) -> Translation:
    config.ignore("robust_masking")
    options = {"axis": config["axis"], "zero_masked": config.writer.version >= (3, 10)}
    return Translation("softmax", options, keeps_mask=True)


def _dropout(config: Options, noise: str = "plain", spatial: bool = False) -> Translation:
    config.expect("data_format", "channels_last")
    options = {
        "rate": config["stddev" if noise == "additive" else "rate"],
        "noise_shape": config.get("noise_shape"),
        "spatial": spatial,
        "noise": noise,
    }
    return Translation("dropout", options, keeps_mask=True)


def _pool(config: Options, reduce: str, rank: int) -> Translation:
    config.expect("data_format", "channels_last")
    config.expect("padding", "valid", "same")
    size = _each(config["pool_size"], rank)
    strides = _each(config.get("strides") or size, rank)
    options = {"reduce": reduce, "pool_size": size, "strides": strides}
    return Translation("pool", {**options, "padding": config["padding"]})


def _global_pool(config: Options, reduce: str, rank: int) -> Translation:
    config.expect("data_format", "channels_last")
    options = {"reduce": reduce, "rank": rank, "keepdims": bool(config.get("keepdims"))}
    return Translation("global_pool", options)


def _merge(config: Options, mode: str) -> Translation:
    options = {"mode": mode, "mask_rule": config.writer.mask_rule}
    return Translation("merge", options, keeps_mask=config.writer.merges_keep_mask)


def _concatenate(config: Options) -> Translation:
    options = {"axis": config["axis"], "mask_rule": config.writer.mask_rule}
    return Translation("concatenate", options, keeps_mask=config.writer.merges_keep_mask)


def _dot(config: Options) -> Translation:
    return Translation("dot", {"axes": _each(config["axes"], 2), "normalize": config["normalize"]})


def _attention(config: Options, score: str | None = None) -> Translation:
    score = score or config.get("score_mode", "dot")
    names = ["scale"] * bool(config["use_scale"]) + ["concat_score_weight"] * (score == "concat")
    options = {
        "score": score,
        "dropout": config.get("dropout", 0.0),
        "zero_masked": config.writer.version >= (3, 16),
    }
    if config.get("causal"):  # Later releases say it in each call.
        options["causal"] = True
    slots = [Slot(name, None) for name in names]
    return Translation("attention", options, slots, config.writer.merges_keep_mask)


def _edges(config: Options, kind: str, key: str, rank: int) -> Translation:
    config.expect("data_format", "channels_last")
    widths = [config[key]] if rank == 1 else config[key]
    return Translation(kind, {"widths": [_each(pair, 2) for pair in widths]})


def _flatten(config: Options) -> Translation:
    config.expect("data_format", "channels_last")
    return Translation("flatten")


def _identity(config: Options, keeps_mask: bool = True) -> Translation:
    config.ignore("l1", "l2")
    return Translation("identity", keeps_mask=keeps_mask)


def _copying(kind: str, *keys: str, keeps_mask: bool = False) -> Callable[[Options], Translation]:
    return lambda config: Translation(kind, {key: config[key] for key in keys}, (), keeps_mask)


_ACTIVATION_LAYERS = ("ReLU", "LeakyReLU", "ThresholdedReLU", "ELU")
MERGING_LAYERS = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
_POOLS = [(reduce, rank) for reduce in ("Max", "Average") for rank in (1, 2)]

LAYERS: dict[str, Callable[[Options], Translation]] = {
    "Dense": _dense,
    "Embedding": _embedding,
    "Masking": _copying("masking", "mask_value"),
    "Conv1D": partial(_conv, rank=1),
    "Conv2D": partial(_conv, rank=2),
    "BatchNormalization": _batch_norm,
    "BatchNormalizationV1": _batch_norm,
    "BatchNormalizationV2": _batch_norm,
    "LayerNormalization": _layer_norm,
    "Activation": lambda config: Translation(
        "activation", {"activation": activation(config)}, keeps_mask=True
    ),
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    "ThresholdedReLU": _thresholded_relu,
    "ELU": _copying("elu", "alpha", keeps_mask=True),
    "PReLU": _prelu,
    "Softmax": _softmax,
    "Dropout": _dropout,
    "SpatialDropout1D": partial(_dropout, spatial=True),
    "SpatialDropout2D": partial(_dropout, spatial=True),
    "AlphaDropout": partial(_dropout, noise="alpha"),
    "GaussianDropout": partial(_dropout, noise="gaussian"),
    "GaussianNoise": partial(_dropout, noise="additive"),
    **{f"{r}Pooling{n}D": partial(_pool, reduce=r.lower(), rank=n) for r, n in _POOLS},
    **{f"Global{r}Pooling{n}D": partial(_global_pool, reduce=r.lower(), rank=n) for r, n in _POOLS},
    **{name: partial(_merge, mode=name.lower()) for name in MERGING_LAYERS},
    "Concatenate": _concatenate,
    "Dot": _dot,
    "Attention": _attention,
    "AdditiveAttention": partial(_attention, score="additive"),
    "RepeatVector": _copying("repeat", "n"),
    "Reshape": _copying("reshape", "target_shape"),
    "Permute": _copying("permute", "dims"),
    "Flatten": _flatten,
    **{f"ZeroPadding{n}D": partial(_edges, kind="pad", key="padding", rank=n) for n in (1, 2)},
    **{f"Cropping{n}D": partial(_edges, kind="crop", key="cropping", rank=n) for n in (1, 2)},
    "UpSampling1D": _copying("upsample", "size"),
    "Identity": lambda config: _identity(config, keeps_mask=config.writer.dialect == "keras3"),
    "ActivityRegularization": _identity,
}
