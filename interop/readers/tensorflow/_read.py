"""Reads a TensorFlow model by its Keras config, else its graph, else its objects or names."""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from interop._errors import InteropError, in_brief
from interop._files import check_file, first_bytes
from interop._hints import Hints
from interop._source import Description
from interop.readers import keras
from interop.readers.tensorflow._checkpoint import Checkpoint, read_checkpoint
from interop.readers.tensorflow._layers import GraphLayers
from interop.readers.tensorflow._locate import Files, locate
from interop.readers.tensorflow._names import add_named_layers
from interop.readers.tensorflow._objects import (
    keras_metadata,
    keras_objects,
    object_graph,
    tf1_cell_names,
)
from interop.readers.tensorflow._protos import parse, read_meta_graph
from interop.readers.tensorflow._scopes import standard_cell, variable_scope

_KERAS_OF_TF1 = "2.1.6-tf"
_WORTH_COLLECTING = 64 << 20  # Bytes.
# What a graph raises whose nodes lack inputs or attributes, or whose shapes do not agree.
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Reading:
    """A description, and where its layers were read from a graph, that graph."""

    description: Description
    graph_def: Any = None
    graph: GraphLayers | None = None


def read(path: Path, hints: Hints) -> Description:
    description = read_with_graph(path, hints).description
    if sum(tensor.nbytes for tensor in description.tensors.values()) > _WORTH_COLLECTING:
        gc.collect()  # A graph's loops are reference cycles, and a frozen one holds every weight.
    return description


def read_with_graph(path: Path, hints: Hints) -> Reading:
    files = locate(path)
    json_given = hints.architecture is not None and _is_json(hints.architecture)
    graph_file = files.graph if hints.architecture is None or json_given else hints.architecture
    if files.prefix is None and hints.architecture is not None:
        raise InteropError(f"{path} is a graph, which is its own architecture. Omit that option.")
    if graph_file is not None and graph_file.is_dir():
        graph_file = locate(graph_file).graph or graph_file
    meta_graph = None if graph_file is None else read_meta_graph(graph_file)
    checkpoint = _variables(files, meta_graph)
    if json_given and checkpoint.object_graph is None:
        raise InteropError(
            f"{path} names its variables as TensorFlow 1 does, so a Keras JSON architecture cannot "
            "place them. Pass its graph (.meta, .pb or .pbtxt) as architecture=."
        )

    metadata = {}
    if checkpoint.object_graph is not None and graph_file is not None:
        metadata = keras_metadata(graph_file, meta_graph)
    if graph_file is not None and not json_given and not metadata:
        reading = _from_graph(graph_file, meta_graph, checkpoint, hints)
    else:
        reading = Reading(Description(format="", layers={}, tensors=dict(checkpoint.tensors)))
    description, name = reading.description, _format(files, checkpoint)
    if checkpoint.object_graph is None:
        reading = replace(reading, description=_with_names(reading, checkpoint, hints, name))
    elif not description.layers and not description.refused:
        reading = Reading(_from_objects(path, checkpoint, metadata, hints, name))
    reading.description.format = name
    reading.description.skipped += checkpoint.skipped
    return reading


def _with_names(reading: Reading, checkpoint: Checkpoint, hints: Hints, name: str) -> Description:
    """A graph that only stores variables, or hands them to cuDNN, leaves them to their names."""
    description, graph = reading.description, reading.graph
    applied = graph.inventory.applied_scopes() if graph else set()
    unread = [key for key in checkpoint.tensors if key in description.tensors]
    unread = [key for key in unread if variable_scope(key) not in applied]
    only_keras = not description.layers and not description.refused
    if only_keras and (root := keras_objects(unread)):
        # Cells got a scope of their own in TensorFlow 2; before it, gates were hard sigmoids.
        version = None if any("_cell" in key for key in unread) else _KERAS_OF_TF1
        return keras.read_object_graph(root, description.tensors, hints, name, version)
    before = len(description.layers)
    add_named_layers(description, unread, hints)
    if graph and len(description.layers) == before:
        description.refused |= graph.inventory.cudnn_refusals()
    return description


def _from_objects(
    path: Path, checkpoint: Checkpoint, metadata: dict[int, str], hints: Hints, name: str
) -> Description:
    nodes = parse("TrackableObjectGraph", checkpoint.object_graph or b"", path).nodes
    root = object_graph(nodes, metadata, path)
    description = keras.read_object_graph(root, checkpoint.tensors, hints, format=name)
    tensors = description.tensors
    renamed = {key: new for key, new in tf1_cell_names(nodes).items() if key in tensors}
    if description.graph is None and any(map(standard_cell, renamed.values())):
        description.tensors = {renamed.get(key, key): array for key, array in tensors.items()}
        add_named_layers(description, list(renamed.values()), hints)
    return description


def _is_json(path: Path) -> bool:
    if path.is_dir():
        return False
    check_file(path)
    # In any of JSON's encodings, with or without a byte order mark.
    start = first_bytes(path)
    return b"\x12" not in start and start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in b'{["'


def _variables(files: Files, meta_graph: Any) -> Checkpoint:
    nodes = meta_graph.graph_def.node if meta_graph else ()
    has_variables = any(node.op in ("Variable", "VariableV2", "VarHandleOp") for node in nodes)
    if files.prefix is None or (files.saved_model and not has_variables):
        return Checkpoint()
    return read_checkpoint(files.prefix)


def _from_graph(graph_file: Path, meta_graph: Any, checkpoint: Checkpoint, hints: Hints) -> Reading:
    try:
        graph = GraphLayers(meta_graph, checkpoint.tensors, hints)
    except InteropError:
        raise
    except _MALFORMED as error:
        raise InteropError(
            f"{graph_file} is not a complete, valid TensorFlow graph "
            f"({in_brief(error)!r}). Download or save it again."
        ) from error
    unstored = graph.inventory.unstored()
    if unstored and not graph.description.layers and not graph.inventory.applied_scopes():
        raise InteropError(
            f"{graph_file} applies variables such as {unstored[0]} whose values are not "
            "there. Load the checkpoint that belongs to it, with this graph as architecture=."
        )
    return Reading(graph.description, meta_graph.graph_def, graph)


def _format(files: Files, checkpoint: Checkpoint) -> str:
    if files.prefix is None:
        return "TensorFlow frozen graph"
    version = "TF1" if checkpoint.object_graph is None else "TF2"
    return f"{version} {'SavedModel' if files.saved_model else 'checkpoint'}"
