"""The object graph of a TF2 checkpoint or SavedModel, with Keras's metadata where there is any."""

from __future__ import annotations

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from interop._errors import InteropError
from interop._limits import check_config, check_entries
from interop.readers.keras import Trackable
from interop.readers.tensorflow._protos import parse_file
from interop.readers.tensorflow._scopes import is_cell_variable, standard_cell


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


def tf1_cell_names(nodes: Any) -> dict[str, str]:
    """By key, the names of the variables of TF1 cells, which have no attributes to go by."""
    names = {entry.checkpoint_key: entry.full_name for node in nodes for entry in node.attributes}
    counts = Counter(names.values())
    keras_scopes = {name.rpartition("/")[0] for name in counts if name.endswith("recurrent_kernel")}
    return {
        key: name if counts[name] == 1 else f"{name}:{number}"  # A repeated name fits no cell.
        for number, (key, name) in enumerate(names.items())
        if is_cell_variable(name) and name.rpartition("/")[0] not in keras_scopes
    }


def keras_objects(keys: list[str]) -> Trackable | None:
    """The objects that the names in a TF1 checkpoint imply, if all of its cells are Keras's."""
    scopes = {key.rpartition("/")[0] for key in keys if key.endswith("/recurrent_kernel")}
    if not scopes or any(standard_cell(k) and k.rpartition("/")[0] not in scopes for k in keys):
        return None
    root = Trackable()
    for key in keys:
        item = root
        for part in key.split("/"):
            part = re.sub(r"^(forward|backward)_.*", r"\1_layer", part)
            part = re.sub(r"^(lstm|gru|simple_rnn)_cell(_\d+)?$", "cell", part)
            item = item.children.setdefault(part, Trackable())
        if item.key is not None:  # Stacked cells, whose names do not give their order.
            return None
        item.key = key
    return root


def object_graph(nodes: Any, metadata: dict[int, str], source: Path) -> Trackable:
    """The root. A SavedModel numbers its objects as its checkpoint does."""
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
