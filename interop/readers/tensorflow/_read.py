"""Reads a TensorFlow model by its Keras config, else its graph, else its objects or names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interop._errors import InteropError
from interop._files import check_file, first_bytes
from interop._source import Description, Hints
from interop.readers import keras
from interop.readers.tensorflow._checkpoint import Checkpoint, read_checkpoint
from interop.readers.tensorflow._layers import GraphLayers
from interop.readers.tensorflow._locate import Files, locate
from interop.readers.tensorflow._names import add_named_layers
from interop.readers.tensorflow._objects import keras_metadata, object_graph
from interop.readers.tensorflow._protos import read_meta_graph

# What a graph raises whose nodes lack inputs or attributes, or whose shapes do not agree.
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Reading:
    """A description, and where its layers were read from a graph, that graph."""

    description: Description
    graph_def: Any = None
    graph: GraphLayers | None = None


def read(path: Path, hints: Hints) -> Description:
    return read_with_graph(path, hints).description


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
    reading = None
    if graph_file is not None and not json_given and not metadata:
        reading = _from_graph(graph_file, meta_graph, checkpoint, hints)
    found = reading and (reading.description.layers or reading.description.refused)
    if checkpoint.object_graph is not None and not found:
        root = object_graph(checkpoint.object_graph, metadata, path)
        name = _format(files, checkpoint)
        reading = Reading(keras.read_object_graph(root, checkpoint.tensors, hints, format=name))
    reading = reading or Reading(Description(format="", layers={}, tensors=checkpoint.tensors))

    description = reading.description
    description.format = _format(files, checkpoint)
    description.skipped = [*description.skipped, *checkpoint.skipped]
    if checkpoint.object_graph is None:
        # A graph that only stores the variables, or hands them to cuDNN, says nothing about them.
        applied = reading.graph.inventory.applied_scopes() if reading.graph else ()
        unread = [key for key in checkpoint.tensors if key in description.tensors]
        add_named_layers(description, [key for key in unread if not key.startswith(applied)], hints)
    return reading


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
            f"({type(error).__name__}: {str(error)[:200]!r}). Download or save it again."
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
