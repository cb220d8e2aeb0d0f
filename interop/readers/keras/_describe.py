"""Describes stored weights, with an architecture or without one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from interop._errors import InteropError
from interop._hints import Hints
from interop._names import unused_keras_name
from interop._source import Description
from interop.readers.keras._architecture import MALFORMED, lists_layers, plan_layer
from interop.readers.keras._assemble import Assembly
from interop.readers.keras._found import FoundCell
from interop.readers.keras._infer import add_found_layers
from interop.readers.keras._json import read_json
from interop.readers.keras._plan import Plan
from interop.readers.keras._release import with_custom_activations, writer_of
from interop.readers.keras._writer import Writer


@dataclass(kw_only=True)
class Weights:
    """The weights of one file.

    Attributes:
        container: The kind of file, for people.
        bind: Fills in the keys of a model's plan.
        cells: The recurrent cells that the layout shows without an architecture.
        writer: None where the file does not record it.
        ordered: Whether `cells` keeps the order of a stack of different kinds.
    """

    container: str
    tensors: dict[str, np.ndarray]
    bind: Callable[[Plan], None]
    cells: Sequence[FoundCell] = ()
    writer: Writer | None = None
    ordered: bool = True


def describe(weights: Weights, config: Mapping[str, Any] | None, hints: Hints) -> Description:
    """`config` is the file's own architecture, which gives way to one from the user."""
    if hints.architecture is not None:
        config = read_json(hints.architecture, hints.architecture)
        if not lists_layers(config):
            raise InteropError(
                f"{hints.architecture} lists no layers. Pass the text of model.to_json() for a "
                "Sequential or Functional model, or leave architecture= out."
            )
    if config is None or not lists_layers(config):
        return _describe_weights(weights, hints)
    try:
        return _describe_model(weights, config, hints)
    except InteropError:
        raise
    except (*MALFORMED, RecursionError, ValueError) as error:
        raise InteropError(
            f"The architecture is not as Keras writes it ({error!r}). Save the model again."
        ) from error


def _describe_weights(weights: Weights, hints: Hints) -> Description:
    writer = weights.writer
    title = "Keras" if writer is None else writer.title
    description = Description(format=f"{title} {weights.container}", layers={})
    names = {}
    for key, array in weights.tensors.items():
        # An .h5 file names a weight after its layer, and stores it under that name again.
        name = re.sub(r"^([^/]+/)\1|:0$", r"\1", key)
        names[key] = name = unused_keras_name(name, description.tensors)
        description.tensors[name] = array
    add_found_layers(description, weights.cells, names, writer, hints, ordered=weights.ordered)
    if writer is not None and writer.in_tensorflow and writer.version == (2, 2, 4):
        description.notes.append(
            "Keras 2.2.4-tf came with TensorFlow 1.13 to 2.1. The default recurrent_activation "
            "was hard_sigmoid in TensorFlow 1 and is sigmoid in TensorFlow 2."
        )
    return description


def _describe_model(weights: Weights, config: Mapping[str, Any], hints: Hints) -> Description:
    writer = weights.writer
    if writer is None or hints.architecture is not None:
        writer = writer_of(config, writer, hints)
    writer = with_custom_activations(writer, config, hints)
    model = plan_layer(config, writer)
    # Most subclasses only change how they train, but the file does not show that.
    offered = hints.assume_defaults or hints.gives(model.name, "overrides_call")
    if model.kind != "model" and offered and not hints.flag(model.name, "overrides_call", False):
        model.kind = "model"
    weights.bind(model)
    assembly = Assembly(weights.tensors, writer, hints, f"{writer.title} {weights.container}")
    description = assembly.finish(model)
    # A custom layer may hold recurrent ones. Their options are not recorded, so they are only
    # asked for when there is nothing else to load, or when the user has offered answers.
    named = {key for plan in model.walk() if plan.name in description.refused for key in plan.keys}
    unclaimed = assembly.names.keys() - named
    hidden = [cell for cell in weights.cells if cell.keys[0] in unclaimed]
    if not description.layers or hints.assume_defaults or hints.values:
        add_found_layers(
            description, hidden, assembly.names, writer, hints, ordered=weights.ordered
        )
    else:
        for cell in hidden:
            description.refused[unused_keras_name(cell.layer, description.layers)] = (
                "it lies inside a custom layer, which does not record its options; "
                "pass values= or assume_defaults=True to load it too"
            )
    return description
