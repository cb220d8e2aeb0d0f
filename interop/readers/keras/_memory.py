"""Keras models, layers and cells that are in memory, from Keras 3 or tf_keras."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from interop._description import AnyCell, Layer
from interop._errors import InteropError, UnsupportedError
from interop._hints import Hints
from interop._names import unused_keras_name
from interop._source import Description
from interop.readers.keras._architecture import lists_layers, plan_layer
from interop.readers.keras._assemble import Assembly
from interop.readers.keras._config import is_from_keras
from interop.readers.keras._json import plain
from interop.readers.keras._plan import PYTHON_CODE, Plan, unrunnable
from interop.readers.keras._recurrent import CELLS, RECURRENT, plan_cell
from interop.readers.keras._writer import NEWEST_KERAS2, Writer


def read_object(source: Any) -> Description | Layer | AnyCell:
    """A description for a model, a layer for a recurrent layer, and a cell for a cell."""
    package = _package(source)
    if not source.weights:
        raise InteropError(f"{source.name!r} has no weights yet. Build it or call it once first.")
    writer = Writer.named(getattr(package, "__version__", NEWEST_KERAS2), "tensorflow")
    tensors: dict[str, np.ndarray] = {}
    keys: dict[int, str] = {}
    for weight in _variables(source):
        keys[id(weight)] = key = unused_keras_name(getattr(weight, "path", weight.name), tensors)
        tensors[key] = np.array(weight.numpy())
    entry = _entry(source, package)
    if entry["class_name"] in CELLS:
        try:
            return plan_cell(entry, writer).make(iter(tensors.values()), {})
        except UnsupportedError as reason:
            raise UnsupportedError(f"{source.name!r} cannot be converted: {reason}.") from reason
    if lists_layers(entry):
        model = plan_layer(entry, writer)
        _bind(model, source, keys)
    else:
        model = unrunnable(source.name, type(source).__name__, PYTHON_CODE)
        for layer in dict.fromkeys(_innermost_layers(source)):
            model.members.append(plan_layer(_entry(layer, package), writer))
            _bind(model.members[-1], layer, keys)
    description = Assembly(tensors, writer, Hints(), f"{writer.title} model").finish(model)
    if entry["class_name"] in RECURRENT and description.layers:
        if model.members[0].options.get("flips_input"):
            raise UnsupportedError(
                f"{source.name!r} wraps a layer with go_backwards=True, which jaxrnn.Bidirectional "
                "cannot do alone. Pass a model that holds it."
            )
        return description.layers[source.name]
    return description


def _package(source: Any) -> Any:
    for base in type(source).__mro__:
        package = base.__module__.partition(".")[0]
        if base.__name__ == "Layer" and package in ("keras", "tf_keras"):
            return sys.modules[package]
    raise InteropError(
        f"from_keras takes a Keras model, layer or cell, and got {type(source).__name__}. "
        "For a file, use interop.load."
    )


def _variables(layer: Any) -> list[Any]:
    """Its weights, without the lookup tables that tf_keras lists among them."""
    return [weight for weight in layer.weights if hasattr(weight, "numpy")]


def _entry(layer: Any, package: Any) -> dict[str, Any]:
    """The layer as a file would record it; without a config where Keras cannot give one."""
    entry = {"class_name": type(layer).__name__, "module": type(layer).__module__}
    # A subclass of a Functional or Sequential model that leaves `call` alone computes the same.
    inherited = type(layer).call.__qualname__ in ("Functional.call", "Sequential.call")
    if not is_from_keras(entry) and not inherited:
        return {**entry, "name": layer.name}
    try:
        if inherited:
            own = {"class_name": type(layer).call.__qualname__.partition(".")[0], "module": None}
            return plain(json.loads(layer.to_json())) | own
        return plain(package.saving.serialize_keras_object(layer))
    except (NotImplementedError, TypeError):  # It holds a custom layer without get_config.
        return {**entry, "module": "custom", "name": layer.name}


def _innermost_layers(layer: Any) -> Iterator[Any]:
    """The recurrent layers in `layer`, and the other layers with weights that hold none."""
    inner = [
        one for one in layer._flatten_layers(include_self=False, recursive=False) if one.weights
    ]
    if type(layer).__name__ in RECURRENT or not inner:
        yield layer
    else:
        for one in inner:
            yield from _innermost_layers(one)


def _bind(plan: Plan, layer: Any, keys: Mapping[int, str]) -> None:
    if plan.wiring is not None:
        layers = {one.name: one for one in layer.layers}
        for member in plan.members:
            if member.name in layers:
                _bind(member, layers[member.name], keys)
    elif plan.members:
        _bind(plan.members[0], layer.layer, keys)
    else:
        directions = ("forward_layer", "backward_layer")
        parts = [getattr(layer, name) for name in directions if hasattr(layer, name)] or [layer]
        plan.keys = [keys[id(weight)] for part in parts for weight in _variables(part)]
        if not plan.is_opaque and len(plan.keys) != len(plan.slots):
            plan.refuse("it has other weights than its class has, as under LoRA")
