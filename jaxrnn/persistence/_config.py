"""Configs: descriptions from which a module can be built again."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn.persistence._changes import assign, restore_key_orders
from jaxrnn.persistence._comparison import Comparison
from jaxrnn.persistence._decode import Decoder
from jaxrnn.persistence._encode import Encoder
from jaxrnn.persistence._paths import Path, describe

Config = dict[str, Any]


def get_config(module: nnx.Module) -> Config:
    """Describes a module, without its weights, as `{"class": name, "options": {...}}`.

    The config is plain JSON, except that arrays and unregistered functions and classes stay in
    it as they are. jaxrnn's own modules have this as a method.

    Example:
        >>> config = jaxrnn.get_config(jaxrnn.GRUCell(3, 5, rngs=nnx.Rngs(0)))
        >>> config["class"], config["options"]["hidden_features"]
        ('jaxrnn.GRUCell', 5)
    """
    return checked_config(module, Encoder(), build_weightless).config


def from_config(config: Config, *, rngs: nnx.Rngs | None = None, placement: Any = None) -> Any:
    """Builds the module that `get_config` described, with new weights.

    Args:
        config: From `get_config`, perhaps edited or passed through JSON.
        rngs: Draws the weights.
        placement: If given, replaces the placement of every `DeviceWrapper`.

    Example:
        >>> config = jaxrnn.RNN(jaxrnn.GRUCell(3, 5, rngs=nnx.Rngs(0))).get_config()
        >>> config["options"]["cell"]["options"]["hidden_features"] = 7
        >>> jaxrnn.from_config(config, rngs=nnx.Rngs(1))(jnp.ones((2, 9, 3))).shape
        (2, 9, 7)
    """
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(
            f"rngs must be an nnx.Rngs, not {type(rngs).__name__}. Pass nnx.Rngs(seed)."
        )
    module = _build(config, Decoder(rngs, placement=placement))
    restore_key_orders(module, config)
    return module


@dataclasses.dataclass(frozen=True)
class CheckedConfig:
    """A config, the weightless module that it gives, and how that still differs, if it does."""

    config: Config
    rebuilt: nnx.Module
    obstacle: str | None


def checked_config(
    module: nnx.Module, encoder: Encoder, rebuild: Callable[[Config], nnx.Module]
) -> CheckedConfig:
    """Encodes a module, then adds assignments until rebuilding gives the same module."""
    if not isinstance(module, nnx.Module) or isinstance(module, nnx.List | nnx.Dict):
        raise TypeError(
            f"Expected a cell, a layer or another nnx.Module, but got {type(module).__name__}. "
            "The module comes first, as in jaxrnn.save(module, path)."
        )
    config = encoder.encode(module, ())
    tried: set[tuple[Path, Path | None]] = set()
    while True:
        try:
            rebuilt = rebuild(config)
        except Exception as error:
            raise ValueError(
                f"{type(module).__name__} cannot be rebuilt from its options: {error}\n"
                "A constructor must accept the values of its attributes of the same names (or "
                "those from constructor_options()), and must run under nnx.eval_shape."
            ) from error
        found = Comparison(module, rebuilt)
        new = [a for a in found.assignments if (a.path, a.same_as) not in tried]
        if not new:
            break
        for assignment in new:
            path, same_as = assignment.path, assignment.same_as
            tried.add((path, same_as))
            source = (
                {"value": encoder.encode(assignment.value, path)}
                if same_as is None
                else {"same_as": list(same_as)}
            )
            config.setdefault("assignments", []).append({"path": list(path), **source})
    if found.key_orders:
        config["key_orders"] = [{"path": list(p), "keys": keys} for p, keys in found.key_orders]
    obstacle = found.obstacle
    if found.assignments and obstacle is None:
        obstacle = (
            f"{describe(found.assignments[0].path)} comes out differently when rebuilt, as an "
            "object does that makes arrays and is not an nnx.Module"
        )
    return CheckedConfig(config, rebuilt, obstacle)


def build_weightless(
    config: Config, read_tensor: Callable[[str], Any] | None = None, placement: Any = None
) -> nnx.Module:
    """The module with a `ShapeDtypeStruct` for each array. Nothing is drawn or allocated."""
    flattened = []

    def trace() -> None:
        decoder = Decoder(nnx.Rngs(0), read_tensor, placement)
        module = _build(config, decoder)
        _mark_arrays_as_data(module)
        leaves, structure = jax.tree.flatten(nnx.split(module))
        flattened.append((structure, list(map(_struct_of, leaves))))
        for stand_in in decoder.stand_ins:
            stand_in.usable = False

    jax.eval_shape(trace)
    return nnx.merge(*jax.tree.unflatten(*flattened[0]))


def _build(config: Config, decoder: Decoder) -> Any:
    if not isinstance(config, dict) or "class" not in config:
        raise ValueError("A config is a dict with 'class' and 'options', as from get_config().")
    module = decoder.decode(config)
    if not isinstance(module, nnx.Module):
        raise ValueError(f"The config describes {config['class']!r}, which is not a module.")
    for change in config.get("assignments", ()):
        assign(module, change, decoder.decode_attribute)
    return module


def _mark_arrays_as_data(root: nnx.Module) -> None:
    """On Python 3.11 Flax takes a bare tracer for a static attribute, unlike the array itself."""
    for _, module in list(nnx.iter_modules(root)):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                nnx.Module.__setattr__(module, name, nnx.data(value))


def _struct_of(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    return jax.ShapeDtypeStruct(jnp.shape(leaf), dtype)
