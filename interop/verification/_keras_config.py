"""Makes an architecture safe to hand to Keras, and one that today's Keras can build."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from interop._errors import UnsupportedError
from interop.readers.keras._config import dtype_policy, is_from_keras
from interop.readers.keras._functions import function_name
from interop.readers.keras._json import objects_in
from interop.readers.keras._keras1 import upgrade, upgrade_merge
from interop.readers.keras._layers import LAYERS
from interop.readers.keras._recurrent import CELLS, RECURRENT
from interop.verification._recording import NotComparedError

UNSET = "Unset"  # The class of the matrices' initialiser, which the caller provides.
_UNSET_ENTRY = {"class_name": UNSET, "config": {}}
_HARMLESS = {
    *(*LAYERS, *CELLS, *RECURRENT, "Sequential", "Functional", "Model", "InputLayer"),
    *("TimeDistributed", "TFOpLambda", "SlicingOpLambda", "TensorShape", UNSET),
    *("__keras_tensor__", "__tuple__", "__slice__", "__ellipsis__"),
}
_TRAINING_ONLY = ("regularizer", "constraint", "compile_config", "training_config")
_LARGE_WEIGHTS = {
    "Embedding": ("embeddings_initializer",),
    "Dense": ("kernel_initializer",),
    **dict.fromkeys(("SimpleRNN", "LSTM", "GRU"), ("kernel_initializer", "recurrent_initializer")),
}
_CUDNN: dict[str, tuple[str, dict[str, Any]]] = {
    "CuDNNLSTM": ("LSTM", {"recurrent_activation": "sigmoid"}),
    "CuDNNGRU": ("GRU", {"recurrent_activation": "sigmoid", "reset_after": True}),
}


def modernised(value: Any, *, keras1: bool) -> Any:
    """Without anything that serves only training, in float32, and in Keras 2's words."""
    if isinstance(value, list):
        return [modernised(item, keras1=keras1) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("class_name") == "function" and is_from_keras(value):
        return value["config"]  # An activation's name.
    entry = {key: item for key, item in value.items() if not key.endswith(_TRAINING_ONLY)}
    if isinstance(entry.get("config"), Mapping) and "class_name" in entry:
        entry["class_name"], entry["config"] = _layer(entry["class_name"], entry["config"], keras1)
    return {key: modernised(item, keras1=keras1) for key, item in entry.items()}


def check_harmless(config: Any) -> None:
    """Keras builds whatever a config names, so it only gets configs of plain layers."""
    for entry in entries(config):
        name = str(entry["class_name"])
        try:
            known = is_from_keras(entry) and (name in _HARMLESS or function_name(name))
        except UnsupportedError:
            known = False
        if not known:
            raise NotComparedError(f"its architecture names {name!r}, which might run code")


def entries(value: Any) -> Iterator[Mapping[str, Any]]:
    """Every object in a config, outer ones first."""
    return (one for one in objects_in(value) if "class_name" in one)


def _layer(name: str, given: Mapping[str, Any], keras1: bool) -> tuple[str, dict[str, Any]]:
    config = dict(given)
    if name.startswith("__"):
        return name, config
    if name == "Merge":
        name, config = upgrade_merge(config)
    elif keras1:
        name, config = upgrade(name, config)
        unknown = ("consume_less", "mode", *(("input_dim", "input_length") * (name != "Embedding")))
        config = {key: item for key, item in config.items() if key not in unknown}
    name, fixed = _CUDNN.get(name, (name, {}))
    config |= fixed | {key: "zeros" for key in config if key.endswith("initializer")}
    config |= dict.fromkeys(_LARGE_WEIGHTS.get(name.removesuffix("Cell"), ()), _UNSET_ENTRY)
    if name in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)  # Before the option existed.
    if config.get("dtype") is not None and name != "Cast":
        policy = dtype_policy(config)
        config["dtype"] = "float32" if "16" in policy and "float" in policy else policy
    return name, config
