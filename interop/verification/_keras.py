"""Runs a Keras model from any of its containers in real Keras."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

from interop._description import Layer
from interop._extras import require
from interop._graph import Graph
from interop._parts import cells_of
from interop._probes import draw, enough_steps, graph_ports, why_it_cannot_run
from interop.readers.keras._read import _unpack
from interop.readers.keras._recurrent import RECURRENT
from interop.readers.keras._writer import Writer
from interop.readers.tensorflow._locate import locate
from interop.readers.tensorflow._objects import keras_metadata
from interop.readers.tensorflow._protos import read_meta_graph
from interop.verification import _stored
from interop.verification._keras_config import UNSET, check_harmless, entries, modernised
from interop.verification._keras_layers import record_keras_layer
from interop.verification._keras_memory import assign_in_pieces, unset_initialiser
from interop.verification._recording import ModelRecording, NotComparedError, Recording, Source
from interop.writers._checks import call_keras

_MASK_RULES = (
    *("has_zero_outputs", "repeats_state", "mask_rule", "merges_keep_mask"),
    *("sequences_keep_mask", "forwards_given_masks"),
)


@dataclass
class _Container:
    """What a file holds.

    Attributes:
        weights: A path whose suffix tells Keras the layout.
        loose: Configs of single layers, which a SavedModel has even for a subclassed model.
    """

    weights: Path
    stored: list[_stored.Stored]
    config: Any = None
    version: str | None = None
    loose: list[Any] = field(default_factory=list)
    backend: str = "tensorflow"


def record_keras(source: Source, recording: Recording) -> None:
    graph = source.outline.graph
    require("tensorflow", "Verifying a Keras model")
    with _opened(source) as container:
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
    known = (*RECURRENT, "StackedRNNCells", "LSTMCell", "GRUCell", "SimpleRNNCell")
    known += ("__tuple__", UNSET)
    plain = len(found) == 1 and all(e["class_name"] in known for e in entries(found[0]["config"]))
    return found[0] if plain else None


def _record_model(graph: Graph, config: Any, container: _Container, recording: Recording) -> None:
    if obstacle := why_it_cannot_run(graph):
        raise NotComparedError(f"of {obstacle}")
    check_harmless(config)
    assumed = {one.option: one.value for one in recording.outline.assumptions}
    is_flipped = "theano" in assumed.get("backend", container.backend)
    if is_flipped and any(operation.kind == "conv" for operation in graph.operations()):
        raise NotComparedError("today's Keras does not flip the kernels that Theano stored")
    if "hard_sigmoid" in assumed:
        raise NotComparedError("its architecture and weights come from different Keras generations")
    package = require("keras" if graph.dialect == "keras3" else "tf_keras", "Verifying")
    ports = graph_ports(graph)
    installed = Writer.named(package.__version__)
    version = assumed.get("keras_version", container.version)
    version = version or ("1.2.2" if graph.dialect == "keras1" else package.__version__)
    writer = Writer.named(version)
    padded = all(getattr(writer, rule) == getattr(installed, rule) for rule in _MASK_RULES)
    has_padding = any(port.padding is not None for port in ports)
    inputs = draw(ports, np.random.default_rng(0), steps=enough_steps(graph), padded=padded)
    nested = jax.tree.map(inputs.__getitem__, graph.input_structure)
    with package.utils.custom_object_scope({UNSET: unset_initialiser(package)}):
        model = _load(package, config, container, jax.tree.map(lambda a: a.shape, nested))
    reference = f"Keras {package.__version__} loading the file"
    outputs = call_keras(model, nested)
    if not all(np.isfinite(output).any() for output in outputs):
        raise NotComparedError("Keras itself gives no finite outputs for random inputs")
    recording.model = ModelRecording(reference, inputs, outputs, padded and has_padding)
    if has_padding and not padded:
        recording.gaps.append(
            f"The whole model on padded inputs, because Keras {package.__version__} does not "
            f"treat masks as Keras {version} did."
        )


def _load(package: Any, config: Any, container: _Container, shapes: Any) -> Any:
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


@contextmanager
def _opened(source: Source) -> Iterator[_Container]:
    with ExitStack() as stack:
        if source.outline.format.startswith("TF2"):
            container = _in_checkpoint(source.path)
        else:
            container = _in_hdf5(source.path, stack)
        if (architecture := source.hints().architecture) is not None:
            container.config = json.loads(architecture.read_bytes())
            container.version = container.config.get("keras_version", container.version)
        yield container


def _in_checkpoint(path: Path) -> _Container:
    files = locate(path)
    assert files.prefix is not None
    texts = keras_metadata(files.graph, read_meta_graph(files.graph)) if files.graph else {}
    metadata = {node: json.loads(text) for node, text in texts.items()}
    root = metadata.pop(0, {})
    config = {key: root[key] for key in ("class_name", "config") if key in root}
    loose = [entry for entry in metadata.values() if "config" in entry]
    stored = _stored.in_checkpoint(files.prefix)
    return _Container(files.prefix, stored, config, root.get("keras_version"), loose)


def _in_hdf5(path: Path, stack: ExitStack) -> _Container:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    config = version = None
    if not h5py.is_hdf5(path):
        folder = path if path.is_dir() else _unpack(path, scratch)
        config = json.loads((folder / "config.json").read_bytes())
        version = json.loads((folder / "metadata.json").read_bytes())["keras_version"]
        path = folder / "model.weights.h5"
    with h5py.File(path, "r", locking=False) as file:
        attributes = {**file.attrs, **file.get("model_weights", file).attrs}
    if "model_config" in attributes:
        config = json.loads(attributes["model_config"])
    if isinstance(written := attributes.get("keras_version", version), bytes):
        written = written.decode()
    backend = str(attributes.get("backend", "tensorflow"))
    by_lists = any(name.startswith("layer_names") for name in attributes)
    link = scratch / ("source.h5" if by_lists else "source.weights.h5")
    link.symlink_to(path.absolute())
    return _Container(link, _stored.in_hdf5(path), config, written, backend=backend)
