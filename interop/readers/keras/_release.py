"""Works out which Keras wrote an architecture, where the JSON does not say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from interop._hints import Hints
from interop.readers.keras._config import activation_name
from interop.readers.keras._json import objects_in
from interop.readers.keras._layers import MERGING_LAYERS
from interop.readers.keras._recurrent import RECURRENT
from interop.readers.keras._writer import NEWEST_KERAS2, Writer

_TAKE_MASKS: tuple[str, ...] = (*RECURRENT, "TimeDistributed", "GlobalAveragePooling1D", "Softmax")
_TAKE_MASKS += ("Attention", "AdditiveAttention")
_JOIN_MASKS = (*MERGING_LAYERS, "Concatenate")
# Until Keras had these, people wrote their own, with other approximations and slopes.
_BUILT_IN_SINCE = {"gelu": (2, 4), "leaky_relu": (2, 6)}


def writer_of(config: Mapping[str, Any], of_weights: Writer | None, hints: Hints) -> Writer:
    """The words of an architecture mean what the Keras that wrote the architecture meant."""
    objects = list(objects_in(config))
    keys = {key for one in objects for key in one}
    keras2_only = keys & {"time_major", "batch_input_shape", "implementation"}
    if "keras_version" in config:
        writer = Writer.named(config["keras_version"], config.get("backend"))
    elif "batch_shape" in keys or ("module" in config and not keras2_only):
        known = of_weights is not None and of_weights.dialect == "keras3"
        writer = of_weights if of_weights and known else _keras3(objects, hints)
    elif of_weights is not None and of_weights.dialect != "keras3":
        writer = of_weights
    else:
        writer = Writer.named("1.2.2" if "inner_init" in keys else NEWEST_KERAS2)
    if of_weights is None:
        return writer
    writer = replace(writer, backend=of_weights.backend or writer.backend)
    uses_it = any(value == "hard_sigmoid" for one in objects for value in one.values())
    if uses_it and writer.hard_sigmoid != of_weights.hard_sigmoid:
        # The model was written out again in another Keras, where the word has another slope.
        slope = hints.ask("model", "hard_sigmoid", of_weights.hard_sigmoid)
        writer = replace(writer, own_hard_sigmoid=activation_name(slope, None))
    return writer


def with_custom_activations(writer: Writer, config: Mapping[str, Any], hints: Hints) -> Writer:
    """Asks whether a name that this Keras did not have means what it means today."""
    keys = ("activation", "recurrent_activation", "inner_activation")
    used = [one.get(key) for one in objects_in(config) for key in keys]
    custom = [
        name
        for name, since in _BUILT_IN_SINCE.items()
        if writer.version < since and name in used
        if not hints.flag("model", f"standard_{name}", True)
    ]
    return replace(writer, custom_activations=tuple(custom))


def _keras3(objects: list[Mapping[str, Any]], hints: Hints) -> Writer:
    """Keras 3 records no version in JSON, and its releases differ in their rules for masks."""
    classes = [one.get("class_name") for one in objects]
    built = [
        one["config"]
        for one in objects
        if one.get("class_name") == "Sequential"
        and one["config"]["layers"][0]["class_name"] == "InputLayer"
    ]
    calls = [
        node["kwargs"]
        for one in objects
        if one.get("class_name") in _TAKE_MASKS
        for node in one.get("inbound_nodes", ())
    ]
    # Until 3.16, a built Sequential recorded its shape, and a call the mask that it was handed.
    if any("build_input_shape" not in one for one in built) or any(
        not {"mask", "initial_state"} & set(keywords) for keywords in calls
    ):
        return Writer.named("3.16.0")
    masked = "Masking" in classes or any(one.get("mask_zero") for one in objects)
    if masked and (not (built or calls) or any(name in _JOIN_MASKS for name in classes)):
        return Writer.named(hints.ask("model", "keras_version", "3.15.0"))
    return Writer.named("3.15.0")
