"""The object graph of a TF2 checkpoint or SavedModel, with Keras's metadata where there is any."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from interop._errors import InteropError
from interop._limits import check_config, check_entries
from interop.readers.keras import Trackable
from interop.readers.tensorflow._protos import parse, parse_file


def keras_metadata(graph_file: Path, meta_graph: Any) -> dict[int, str]:
    """The JSON of each Keras object by its number. TensorFlow 2.5 moved it to a file of its own."""
    path = graph_file.with_name("keras_metadata.pb")
    if path.exists():
        check_config(path, path.stat().st_size)
        return {node.node_id: node.metadata for node in parse_file("SavedMetadata", path).nodes}
    objects = enumerate(node.user_object for node in meta_graph.object_graph_def.nodes)
    return {
        at: item.metadata for at, item in objects if item.metadata and "keras" in item.identifier
    }


def object_graph(serialised: bytes, metadata: dict[int, str], source: Path) -> Trackable:
    """The root. A SavedModel numbers its objects as its checkpoint does."""
    nodes = parse("TrackableObjectGraph", serialised, source).nodes
    check_entries(source, len(nodes))
    objects = [Trackable() for _ in nodes]
    try:
        for node, item in zip(nodes, objects, strict=True):
            item.children = {child.local_name: objects[child.node_id] for child in node.children}
            values = (entry for entry in node.attributes if entry.name == "VARIABLE_VALUE")
            item.key = next((entry.checkpoint_key for entry in values), None)
        for number, text in metadata.items():
            objects[number].metadata = json.loads(text)
        return objects[0]
    except (IndexError, ValueError, RecursionError) as error:
        raise InteropError(
            f"The object graph or the Keras metadata of {source} is damaged or belongs to another "
            "model. Download or save all of its files again."
        ) from error
