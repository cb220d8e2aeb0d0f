"""Parses TensorFlow's protocol buffers. Nothing in them is imported into TensorFlow or run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from interop._errors import InteropError, damaged
from interop._extras import require
from interop._files import check_file, first_bytes
from interop._limits import check_bytes
from interop.readers.tensorflow._locate import is_graph_def, is_saved_model

_MESSAGES = {
    "GraphDef": "core.framework.graph_pb2",
    "MetaGraphDef": "core.protobuf.meta_graph_pb2",
    "SavedModel": "core.protobuf.saved_model_pb2",
    "TrackableObjectGraph": "core.protobuf.trackable_object_graph_pb2",
    "SavedMetadata": "python.keras.protobuf.saved_metadata_pb2",
}


def parse(kind: str, data: bytes, source: Path, *, text: bool = False, into: Any = None) -> Any:
    module = require(f"tensorflow.{_MESSAGES[kind]}", f"Reading {source}")
    message = getattr(module, kind)() if into is None else into
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    try:
        if text:
            text_format.Parse(data.decode("utf-8-sig"), message, allow_unknown_field=True)
        else:
            message.ParseFromString(data)
    except (DecodeError, text_format.ParseError, UnicodeError, RecursionError) as error:
        raise damaged(source, error) from error
    return message


def parse_file(kind: str, path: Path, **options: Any) -> Any:
    check_file(path)
    check_bytes(path, path.stat().st_size)
    return parse(kind, path.read_bytes(), path, **options)


def read_meta_graph(path: Path) -> Any:
    """The `MetaGraphDef` of a `.meta` file, a SavedModel or a bare graph, binary or text."""
    check_file(path)
    start = first_bytes(path)
    # Every binary message of these kinds has a control character among its first tags.
    text = not any(byte < 32 and byte not in b"\t\n\r" for byte in start)
    if is_graph_def(start):
        meta_graph = parse("MetaGraphDef", b"", path)
        parse_file("GraphDef", path, text=text, into=meta_graph.graph_def)
    elif is_saved_model(start):
        graphs = parse_file("SavedModel", path, text=text).meta_graphs
        serving = [graph for graph in graphs if "serve" in graph.meta_info_def.tags]
        meta_graph = next(iter(serving or graphs), None)
    else:
        meta_graph = parse_file("MetaGraphDef", path, text=text)
    if meta_graph is None or not meta_graph.graph_def.node:
        raise InteropError(f"{path} holds no TensorFlow graph. Check that it is the right file.")
    return meta_graph
