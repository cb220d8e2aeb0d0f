"""Runs a Keras model from any of its containers in real Keras."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from typing import Any

import h5py
import jax

from interop._description import Layer
from interop._extras import require, require_keras
from interop._graph import Graph
from interop._parts import cells_of
from interop.model._inputs import nested
from interop.readers.keras._recurrent import CELLS, RECURRENT
from interop.readers.keras._writer import Writer
from interop.verification._keras_config import UNSET, check_harmless, entries, modernised
from interop.verification._keras_files import Container, opened
from interop.verification._keras_layers import record_keras_layer
from interop.verification._keras_memory import assign_in_pieces, unset_initialiser
from interop.verification._recording import (
    Leaves,
    NotComparedError,
    Recording,
    check_runnable,
    has_padding,
    record_model,
)
from interop.verification._source import Source
from interop.writers.keras import call_keras

_MASK_RULES = (
    *("has_zero_outputs", "repeats_state", "mask_rule", "merges_keep_mask"),
    *("sequences_keep_mask", "forwards_given_masks"),
)


def record_keras(source: Source, recording: Recording) -> None:
    graph = source.outline.graph
    with opened(source) as container:
        is_keras1 = graph is not None and graph.dialect == "keras1"
        config, loose = modernised([container.config, container.loose], keras1=is_keras1)
        if graph is not None:
            with recording.attempt("The whole model"):
                _record_model(graph, config, container, recording)
        for name, layer in source.layers().items():
            with recording.attempt(f"The layer {name!r}"):
                entry = _entry_named(name, config) or _entry_named(name, loose)
                generation = generation_for(layer, source.outline.format)
                recording.layers[name] = record_keras_layer(
                    layer, entry, container.stored, generation
                )


def generation_for(layer: Layer, format: str) -> int:
    functions = {name for cell in cells_of(layer) for name in (cell.gate_fn, cell.activation_fn)}
    needs_3 = functions & {"hard_sigmoid_keras3", "hard_tanh"}
    is_3 = format.startswith("Keras 3") and "hard_sigmoid_keras2" not in functions
    return 3 if needs_3 or is_3 else 2


def _entry_named(name: str, config: Any) -> Mapping[str, Any] | None:
    """None unless exactly one recurrent layer has the name, and names its activations."""
    found = [
        entry
        for entry in entries(config)
        if entry["class_name"] in RECURRENT
        and name in (entry.get("name"), entry["config"].get("name"))
    ]
    known = (*RECURRENT, *CELLS, "__tuple__", UNSET)
    plain = len(found) == 1 and all(e["class_name"] in known for e in entries(found[0]["config"]))
    return found[0] if plain else None


def _record_model(graph: Graph, config: Any, container: Container, recording: Recording) -> None:
    check_runnable(graph)
    check_harmless(config)
    assumed = {one.option: one.value for one in recording.outline.assumptions}
    is_flipped = "theano" in assumed.get("backend", container.backend)
    if is_flipped and any(operation.kind == "conv" for operation in graph.operations()):
        raise NotComparedError("today's Keras does not flip the kernels that Theano stored")
    if "hard_sigmoid" in assumed:
        raise NotComparedError("its architecture and weights come from different Keras generations")
    package = require_keras(3 if graph.dialect == "keras3" else 2, "Verifying")
    installed = Writer.named(package.__version__)
    version = assumed.get("keras_version", container.version)
    version = version or ("1.2.2" if graph.dialect == "keras1" else package.__version__)
    writer = Writer.named(version)
    padded = all(getattr(writer, rule) == getattr(installed, rule) for rule in _MASK_RULES)

    def run(inputs: Leaves) -> Leaves:
        given = nested(graph.input_structure, inputs)
        with package.utils.custom_object_scope({UNSET: unset_initialiser(package)}):
            model = _load(package, config, container, jax.tree.map(lambda a: a.shape, given))
        return call_keras(model, given)

    reference = f"Keras {package.__version__} loading the file"
    recording.model = record_model(graph, reference, run, padded=padded)
    if not padded and has_padding(graph):
        recording.gaps.append(
            f"The whole model on padded inputs, because Keras {package.__version__} does not "
            f"treat masks as Keras {version} did."
        )


def _load(package: Any, config: Any, container: Container, shapes: Any) -> Any:
    weights = container.weights
    if package.__name__ == "keras" and "module" not in config:
        # Keras 3 reads its .h5 dialect of configs from a whole file only.
        with h5py.File(
            copy := shutil.copyfile(weights, weights.with_name("copy.h5")), "r+"
        ) as file:
            file.attrs["model_config"] = json.dumps(config)
        return package.models.load_model(copy, compile=False)
    serialization = require(f"{package.__name__}.src.saving.serialization_lib", "Verifying")
    with serialization.ObjectSharingScope():  # As when Keras opens a .keras file.
        model = package.models.model_from_json(json.dumps(config))
    if not model.built:
        model.build(shapes)
    if weights.suffix == ".h5":
        assign_in_pieces(model)
        model.load_weights(str(weights))
        return model
    # A checkpoint's root is the model, or holds it under a name.
    keys = [one.key for one in container.stored if "layer_with_weights-0/" in one.key]
    checkpoint = require("tensorflow", "Verifying").train.Checkpoint
    root = checkpoint(model)
    # A SavedModel may have no such key, since it also lists its weights as `variables`.
    if path := min(keys, key=len, default="").partition("layer_with_weights-0/")[0].split("/")[:-1]:
        root = model
        for name in reversed(path):
            root = checkpoint(**{name: root})
    root.read(str(weights)).expect_partial().assert_existing_objects_matched()
    return model
