"""Opens an ONNX model and accounts for each of its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from interop._description import Cell
from interop._errors import InteropError, damaged
from interop._extras import require
from interop._files import check_file, first_bytes
from interop._hints import Hints
from interop._limits import check_bytes, check_graph, check_tensors
from interop._names import unused_name
from interop._source import Description
from interop.readers.onnx._constants import Scope
from interop.readers.onnx._nodes import graphs_in, read_node, recurrent_nodes

_MAX_RANK = 8  # Shorter int64 vectors are axes and shapes, not weights.


def recognises(path: Path) -> bool:
    """A model starts with its IR version, 3 or later, and then a later field of `ModelProto`."""
    start = first_bytes(path, 3) if path.is_file() else b""
    return len(start) == 3 and start[0] == 8 and 3 <= start[1] < 64 and start[2] in b'\x12\x1a"(2:B'


def read(path: Path, hints: Hints) -> Description:
    if hints.architecture is not None:
        raise InteropError(f"{path} is an ONNX model and records its architecture. Omit that.")
    onnx = require("onnx", "Reading an ONNX model")
    from google.protobuf.message import DecodeError

    check_bytes(path, path.stat().st_size)
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise damaged(f"The ONNX model {path}", error) from error
    _check_inlined_size(path, model)
    if model.functions:
        model = require("onnx.inliner", "Reading an ONNX model").inline_local_functions(model)
    graphs = list(graphs_in(model.graph))
    stored = [(scope, *item) for graph, scope in graphs for item in _stored_tensors(graph)]
    check_tensors(path, [(tensor.dims, _itemsize(onnx, path, tensor)) for *_, tensor in stored])
    for scope, name, tensor in stored:
        scope.stored[name] = _to_array(onnx, path, name, tensor)

    description = Description(format="ONNX", layers={})
    cells: dict[Any, Cell] = {}
    for name, (node, scope) in recurrent_nodes(graphs).items():
        try:
            description.layers[name] = read_node(onnx, node, scope, cells)
        except InteropError as error:
            description.refused[name] = str(error)
        else:
            description.notes += _notes(name, node, scope)
    for scope, name, _ in stored:
        array = scope.stored[name]
        is_shape = array.dtype == np.int64 and array.ndim < 2 and array.size <= _MAX_RANK
        if array.dtype.kind in "OSU":
            description.skipped.append(name)
        elif name not in scope.used and not is_shape:
            description.tensors[unused_name(name, description.tensors)] = array
    return description


def _check_inlined_size(path: Path, model: Any) -> None:
    functions: dict[tuple[str, str], list[Any]] = {}
    for function in model.functions:
        functions.setdefault((function.domain, function.name), []).extend(function.node)
    pending, count = [(model.graph.node, 0)], 0
    while pending:
        nodes, depth = pending.pop()
        count += len(nodes)
        check_graph(path, count, depth)
        for node in nodes:
            bodies = [item.g.node for item in node.attribute if item.HasField("g")]
            bodies.append(functions.get((node.domain, node.op_type), ()))
            pending += [(body, depth + 1) for body in bodies if body]


def _stored_tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((node.output[0], item.t) for item in node.attribute if item.name == "value")


def _itemsize(onnx: Any, path: Path, tensor: Any) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or min([0, *tensor.dims]) < 0:
        raise InteropError(f"{path} is damaged: {tensor.name!r} has no valid type or shape.")
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _to_array(onnx: Any, path: Path, name: str, tensor: Any) -> np.ndarray:
    folder = path.parent.resolve()
    if tensor.data_location == tensor.EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if "\0" in location or not (folder / location).resolve().is_relative_to(folder):
            raise InteropError(
                f"{path} keeps {name!r} in {location!r}, outside its own folder, which is never "
                "followed. Export the model with its data in a real file beside it."
            )
        check_file(folder / location)
        length = entries.get("length", "")
        check_bytes(path, int(length) if length.isdecimal() else (folder / location).stat().st_size)
    try:
        return onnx.numpy_helper.to_array(tensor, str(folder))
    except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
        raise damaged(f"The data of {name!r} in {path}", error) from error


def _notes(name: str, node: Any, scope: Scope) -> list[str]:
    states = [state for state in node.input[5:7] if state and scope.has_nonzero_source(state)]
    if not states:
        return []
    return [f"{name} starts from the stored state {states}; pass that as initial_carry."]
