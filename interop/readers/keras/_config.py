"""Reads the options in a layer's config so that none is overlooked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from interop._description import ACTIVATIONS
from interop._errors import InteropError, UnsupportedError
from interop.readers.keras._writer import Writer

_KERAS_PACKAGES = ("keras", "keras_core", "tf_keras", "tensorflow")

# These have no say in what a trained layer computes.
_INERT_ENDINGS = ("initializer", "regularizer", "constraint")
_INERT = {
    *("name", "trainable", "dtype", "seed", "autocast", "dynamic", "weights", "synchronized"),
    *("batch_input_shape", "input_shape", "input_dim", "input_length"),
    *("implementation", "use_cudnn", "unit_forget_bias", "enable_caching_device", "fused"),
    *("lora_rank", "lora_alpha"),  # Keras merges the factors into the kernel that it saves.
}

_RENAMED_ACTIVATIONS = {"swish": "silu", "softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}


def is_from_keras(entry: Mapping[str, Any]) -> bool:
    """False for a user's class that has the name of one of Keras's, where the file shows that."""
    return str(entry.get("module") or "keras").partition(".")[0] in _KERAS_PACKAGES


def activation_name(value: Any, writer: Writer | None) -> str:
    """jaxrnn's name for a Keras activation. `writer` is None where its generation is unknown."""
    if isinstance(value, Mapping) and value.get("class_name") == "function":
        value = value.get("config") if is_from_keras(value) else f"custom {value.get('config')}"
    if value is None:
        return "linear"
    if value == "hard_sigmoid":
        if writer is None:
            raise InteropError(
                "hard_sigmoid has slope 0.2 in Keras 2 and 1/6 in Keras 3, and the file does not "
                "say which wrote it. Give 'hard_sigmoid_keras2' or 'hard_sigmoid_keras3'."
            )
        return writer.hard_sigmoid
    name = value.get("class_name") if isinstance(value, Mapping) else value
    name = _RENAMED_ACTIVATIONS.get(str(name), str(name))
    if writer is not None and name in writer.custom_activations:
        raise UnsupportedError(f"its activation {name!r} is a custom function")
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"its activation {name!r} is not one of jaxrnn.activations.NAMES")
    return name


class Options:
    """A layer's config. Remembers what was read, so that `finish` can refuse the rest."""

    def __init__(self, config: Mapping[str, Any], writer: Writer) -> None:
        self.config = config
        self.writer = writer
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self.config:
            raise UnsupportedError(f"it lacks the option {key!r}, so it is not Keras's own class")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.config.get(key, default)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses an option that is set to anything but `allowed`."""
        value = self.get(key)
        if value is not None and value not in allowed:
            raise UnsupportedError(f"its option {key}={value!r} is not implemented")

    def finish(self) -> None:
        for key in self.config:
            if key not in self._read and key not in _INERT and not key.endswith(_INERT_ENDINGS):
                self.expect(key, False)
        if "_from_" in (policy := dtype_policy(self.config)):
            raise UnsupportedError(f"it is quantised ({policy})")


def dtype_policy(config: Mapping[str, Any]) -> str:
    policy = config.get("dtype")
    if not isinstance(policy, Mapping):
        return str(policy or "float32")
    inner = policy.get("config", {})
    return str(inner.get("name") or f"{inner.get('mode')}_from_{inner.get('source_name')}")
