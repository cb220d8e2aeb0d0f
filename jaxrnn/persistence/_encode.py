"""Turns modules and their options into JSON values."""

import enum
import math
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrnn.persistence._devices import Placement, encode_placement
from jaxrnn.persistence._options import is_weight_initializer, options_of, parameters_of
from jaxrnn.persistence._paths import Path, describe, name_at
from jaxrnn.persistence._registry import name_of

# Flax's names. These only ever draw weights, so a class's default can stand in for them.
_STANDARD_INITIALIZERS = frozenset(
    {"kernel_init", "recurrent_kernel_init", "bias_init", "embedding_init", "scale_init"}
)


class Encoder:
    """Encodes for use in memory: what JSON cannot express stays in the config as it is."""

    def __init__(self) -> None:
        # Each object is kept beside its config, so that no other can take over its id.
        self._described: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._shared_count = 0

    def encode(self, value: Any, path: Path) -> Any:
        if isinstance(value, nnx.Variable):
            value = value.get_raw_value()
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.Enum):
            name = name_of(type(value))
            return {"enum": [name, value.name]} if name else self._unregistered(value, path)
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray | jax.Array):
            return self._array(value, path)
        if _is_dtype(value):
            return {"dtype": jnp.dtype(value).name}
        if isinstance(value, Placement):
            return {"placement": encode_placement(value)}
        if isinstance(value, nnx.Rngs):
            return {"rngs": [name for name, _ in value.items()]}
        if isinstance(value, nnx.RngStream):
            return {"rng_stream": value.tag}
        if name := name_of(value):
            return {"function": name}
        if name_of(type(value)):
            return self._instance(value, path)
        return self._container(value, path)

    def _container(self, value: Any, path: Path) -> Any:
        if type(value) in (list, nnx.List, tuple):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, Mapping):
            entries = {key: self.encode(item, (*path, key)) for key, item in value.items()}
            tag = "nnx_dict" if isinstance(value, nnx.Dict) else "dict"
            if all(isinstance(key, str) for key in entries):
                return {tag: entries}
            return {tag: [[self.encode(key, path), item] for key, item in entries.items()]}
        if isinstance(value, nnx.Module):
            return self._instance(value, path)
        return self._unregistered(value, path)

    def _instance(self, value: Any, path: Path) -> dict[str, Any]:
        if id(value) in self._described:
            _, config = self._described[id(value)]
            if not config:
                raise ValueError(f"{describe(path)} is among its own constructor's arguments.")
            if "shared" not in config:
                config["shared"] = self._shared_count
                self._shared_count += 1
            return config
        config = {}
        self._described[id(value)] = value, config
        kind = name_of(type(value)) or self._unregistered(type(value), path)
        config.update({"class": kind, "options": self._options(value, options_of(value), path)})
        return config

    def _options(self, owner: Any, options: dict[str, Any], path: Path) -> dict[str, Any]:
        return {name: self.encode(value, (*path, name)) for name, value in options.items()}

    def _array(self, value: Any, path: Path) -> Any:
        return value

    def _unregistered(self, value: Any, path: Path) -> Any:
        return value


class FileEncoder(Encoder):
    """Encodes to JSON alone. Arrays join `tensors`, and what has no name is an error."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        super().__init__()
        self._tensors = tensors
        self._names = {id(array): name for name, array in tensors.items()}

    def _options(self, owner: Any, options: dict[str, Any], path: Path) -> dict[str, Any]:
        parameters = parameters_of(type(owner))
        encoded = {}
        for name, value in options.items():
            has_default = name in parameters and parameters[name].default is not Parameter.empty
            if not is_weight_initializer(name, value) or name_of(value):
                encoded[name] = self.encode(value, (*path, name))
            elif not (name in _STANDARD_INITIALIZERS and has_default):
                encoded[name] = {"unsaved_initializer": name}
        return encoded

    def _array(self, value: Any, path: Path) -> Any:
        if id(value) not in self._names:
            # No path gives a name with "%" before a letter.
            name = f"%option.{len(self._tensors)}.{name_at(path[-1:])}"
            self._names[id(value)], self._tensors[name] = name, value
        return {"tensor": self._names[id(value)]}

    def _unregistered(self, value: Any, path: Path) -> Any:
        if isinstance(value, type) or not callable(value):
            name = (value if isinstance(value, type) else type(value)).__name__
            raise ValueError(
                f"{describe(path)} needs the class {name}, which is not registered. "
                f"Call jaxrnn.register({name}) both before saving and before loading."
            )
        raise ValueError(
            f"{describe(path)} is the function {getattr(value, '__name__', value)}, which is not "
            "registered, and a file holds no code. Call jaxrnn.register(function, name=...) both "
            "before saving and before loading."
        )


def _is_dtype(value: Any) -> bool:
    is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    return is_scalar_type or isinstance(value, np.dtype | type(jnp.float32))
