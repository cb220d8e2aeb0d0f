"""The Keras side of TF2 checkpoints and SavedModels."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from interop._hints import Hints
from interop._names import unused_keras_name
from interop._source import Description
from interop.readers.keras._architecture import lists_layers, plan_layer
from interop.readers.keras._assemble import Assembly
from interop.readers.keras._binding import bind_objects
from interop.readers.keras._describe import Weights, describe
from interop.readers.keras._found import CELL_WEIGHTS, FoundCell, cell_at
from interop.readers.keras._infer import add_found_layers
from interop.readers.keras._json import plain
from interop.readers.keras._plan import PYTHON_CODE, Plan, unrunnable
from interop.readers.keras._recurrent import RECURRENT
from interop.readers.keras._trackable import Trackable
from interop.readers.keras._writer import NEWEST_KERAS2, Writer

# Lists that a SavedModel adds to each layer, which lead to the same objects by worse names.
_INDEXES = {"variables", "trainable_variables", "non_trainable_variables", "keras_api", "optimizer"}
_METRICS = "keras_api/metrics/"


def read_object_graph(
    root: Trackable,
    tensors: dict[str, np.ndarray],
    hints: Hints,
    format: str,
    keras_version: str | None = None,
) -> Description:
    """Describes a Keras model in an object graph, whose variables' keys name `tensors`.

    `keras_version` stands in where the file records none; by default it is the last Keras 2.
    """
    paths = dict(_walk(root))
    metadata = {stored: plain(stored.metadata) for stored in paths if stored.metadata}
    versions = [entry["keras_version"] for entry in metadata.values() if "keras_version" in entry]
    config = metadata.get(root)
    # tf.train.Checkpoint(model=...) puts the model one step down.
    models = [stored for stored in paths if "layer_with_weights-0" in stored.children]
    # Only tf.keras writes this layout, so "hard_sigmoid" is never ambiguous in it.
    writer = Writer.named(versions[0] if versions else keras_version or NEWEST_KERAS2, "tensorflow")
    weights = Weights(
        container=format,
        tensors=tensors,
        bind=partial(bind_objects, stored=models[0] if models else root),
        cells=list(_cells(paths)),
        writer=writer,
    )
    if hints.architecture is not None or not metadata or (config and lists_layers(config)):
        description = describe(weights, config, hints)
    else:
        description = _describe_subclassed(weights, writer, paths, metadata, hints)
    description.format = format
    description.skipped = [key for key in description.tensors if key.startswith(_METRICS)]
    for key in description.skipped:
        del description.tensors[key]
    return description


def _walk(root: Trackable) -> Iterator[tuple[Trackable, list[str]]]:
    """Each object with its shortest path."""
    queue: deque[tuple[Trackable, list[str]]] = deque([(root, [])])
    seen = {root}
    while queue:
        stored, path = queue.popleft()
        yield stored, path
        for name, child in stored.children.items():
            if child not in seen and name not in _INDEXES:
                seen.add(child)
                queue.append((child, [*path, name]))


def _cells(paths: dict[Trackable, list[str]]) -> Iterator[FoundCell]:
    for stored, path in paths.items():
        keys = {name: child.key for name, child in stored.children.items() if child.key}
        if "kernel" in keys and "recurrent_kernel" in keys:
            own = [keys.pop(name) for name in CELL_WEIGHTS if name in keys]
            inner = [
                variable.key
                for name, child in stored.children.items()
                if name not in _INDEXES and name != "states" and "random" not in name
                for variable in child.children.values()
                if variable.key and variable.key not in own
            ]
            yield cell_at(path or ["cell"], own, [*keys.values(), *inner])


def _describe_subclassed(
    weights: Weights,
    writer: Writer,
    paths: dict[Trackable, list[str]],
    metadata: dict[Trackable, dict],
    hints: Hints,
) -> Description:
    """A model that is Python code. Each Keras layer in it still records its own config."""
    assembly = Assembly(weights.tensors, writer, hints, weights.container)
    outer = unrunnable("model", "model", PYTHON_CODE)
    planned: list[list[str]] = []
    for stored, entry in metadata.items():  # Outer layers come first.
        path = paths[stored]
        inside = any(path[: len(other)] == other for other in planned)
        if entry.get("class_name") in RECURRENT and "config" in entry and not inside:
            plan = plan_layer(entry, writer)
            bind_objects(plan, stored)
            outer.members.append(plan)
            planned.append(path)
    description = assembly.finish(outer)
    rest = [cell for cell in weights.cells if not _is_planned(cell, outer)]
    rest = [cell._replace(layer=unused_keras_name(cell.layer, description.layers)) for cell in rest]
    add_found_layers(description, rest, assembly.names, writer, hints)
    return description


def _is_planned(cell: FoundCell, model: Plan) -> bool:
    return any(cell.keys[0] in plan.keys for plan in model.members)
