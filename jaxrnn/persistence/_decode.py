"""Builds modules and their options from JSON values."""

import dataclasses
import enum
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._placement import as_sharding
from jaxrnn._types import Array, Shape
from jaxrnn.persistence._devices import decode_placement
from jaxrnn.persistence._options import construct
from jaxrnn.persistence._registry import look_up
from jaxrnn.wrappers._device import DeviceWrapper


@dataclasses.dataclass
class UnsavedInitializer:
    """Takes the place of an initialiser that a file does not name. It gives shapes, not values."""

    name: str
    usable: bool = False

    def __call__(self, key: Array, shape: Shape, dtype: Any = jnp.float32) -> Array:
        if not self.usable:
            raise ValueError(
                f"The initialiser {self.name!r} was not saved with this module. Assign it again, "
                "or pass it to jaxrnn.register before saving."
            )
        return jnp.zeros(shape, dtype)

    __hash__ = object.__hash__


@dataclasses.dataclass
class Decoder:
    """The inverse of `Encoder` and `FileEncoder`. It calls only what is registered or given.

    Attributes:
        rngs: For the constructors that take it.
        read_tensor: Gives an array by name, where the config comes from a file.
        placement: If given, replaces the placement of every `DeviceWrapper`.
    """

    rngs: nnx.Rngs | None
    read_tensor: Callable[[str], Any] | None = None
    placement: Any = None
    stand_ins: list[UnsavedInitializer] = dataclasses.field(default_factory=list)
    _shared: dict[int, Any] = dataclasses.field(default_factory=dict)

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            items = [self.decode(item) for item in value]
            return nnx.List(items) if any(isinstance(i, nnx.Module) for i in items) else items
        if not isinstance(value, dict):
            return value
        if "class" in value:
            return self._instance(value)
        match [*value.items()]:
            case [("tuple", list(items))]:
                return tuple(map(self.decode, items))
            case [("dict", entries)]:
                return self._entries(entries)
            case [("nnx_dict", entries)]:
                return nnx.Dict(self._entries(entries))
            case [("float", str(text))]:
                return float(text)
            case [("dtype", str(name))]:
                return jnp.dtype(name)
            case [("function", str(name))]:
                return look_up(name)
            case [("enum", [str(kind), str(name)])] if isinstance(look_up(kind), enum.EnumType):
                return look_up(kind)[name]
            case [("placement", dict(fields))]:
                return decode_placement(fields)
            case [("rngs", list(tags))]:
                return nnx.Rngs(**{tag: self._new_key() for tag in tags})
            case [("rng_stream", str(tag))]:
                return nnx.RngStream(self._new_key(), tag=tag)
            case [("tensor", str(name))] if self.read_tensor:
                with jax.ensure_compile_time_eval():
                    return self.read_tensor(name)
            case [("unsaved_initializer", str(name))]:
                self.stand_ins.append(UnsavedInitializer(name, usable=bool(self.read_tensor)))
                return self.stand_ins[-1]
        raise ValueError(
            f"The config holds {reprlib.repr(value)}, which stands for no known kind of value. "
            "A dict of options is written {'dict': {...}}."
        )

    def decode_attribute(self, kind: type, name: Any, value: Any) -> Any:
        if name != "placement" or not issubclass(kind, DeviceWrapper):
            return self.decode(value)
        if self.placement is not None:
            return self.placement
        try:
            placement = self.decode(value)
            as_sharding(placement)
        except ValueError as error:
            raise ValueError(
                f"A DeviceWrapper's placement is missing on this machine. {error} To put every "
                "DeviceWrapper somewhere else, give load or from_config an argument such as "
                "placement='cpu:0'."
            ) from error
        return placement

    def _instance(self, config: dict[str, Any]) -> Any:
        if config.get("shared") in self._shared:
            return self._shared[config["shared"]]
        kind = look_up(config["class"]) if isinstance(config["class"], str) else config["class"]
        if not isinstance(kind, type) or not isinstance(config.get("options"), dict):
            raise ValueError(
                f"The config of {config['class']!r} must name a class and have a dict of 'options'."
            )
        options = {
            name: self.decode_attribute(kind, name, value)
            for name, value in config["options"].items()
        }
        instance = construct(kind, options, self.rngs)
        if "shared" in config:
            self._shared[config["shared"]] = instance
        return instance

    def _entries(self, entries: Any) -> dict[Any, Any]:
        pairs = entries.items() if isinstance(entries, dict) else entries
        return {self.decode(key): self.decode(item) for key, item in pairs}

    def _new_key(self) -> Array:
        if self.rngs is None:
            raise ValueError("The module keeps random state. Pass rngs=nnx.Rngs(seed).")
        return self.rngs.params()
