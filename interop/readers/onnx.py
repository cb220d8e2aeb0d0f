"""The LSTM, GRU and RNN nodes of an ONNX model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from interop._description import Bidirectional, Cell, Kind, Layer, Recurrent
from interop._errors import InteropError, UnsupportedError
from interop._extras import require
from interop._files import check_file, first_bytes
from interop._gates import gate_count
from interop._limits import MAX_NESTING, check_bytes, check_tensors
from interop._source import Description, Hints
from interop.readers._cells import (
    as_weights,
    cell_from_rows,
    check_shapes,
    unused_name,
)
from interop.readers._onnx_constants import Scope

_KINDS: dict[str, Kind] = {"RNN": "simple", "GRU": "gru", "LSTM": "lstm"}
_DEFAULT_ACTIVATIONS = {
    "simple": ["tanh"],
    "gru": ["sigmoid", "tanh"],
    "lstm": ["sigmoid", "tanh", "tanh"],
}
_PLAIN_ACTIVATIONS = ("relu", "tanh", "sigmoid", "softsign", "softplus")
# The default alpha and beta of each function that takes them, and the values that have a name here.
_SCALED_ACTIVATIONS: dict[str, tuple[tuple[float, ...], dict[str, tuple[float, ...]]]] = {
    "affine": ((1, 0), {"linear": (1, 0)}),
    "scaledtanh": ((1, 1), {"tanh": (1, 1)}),
    "leakyrelu": ((0.01,), {"leaky_relu": (0.2,), "relu": (0,)}),
    "thresholdedrelu": ((1,), {"relu": (0,)}),
    "elu": ((1,), {"elu": (1,)}),
    "hardsigmoid": (
        (0.2, 0.5),
        {"hard_sigmoid_keras2": (0.2, 0.5), "hard_sigmoid_keras3": (1 / 6, 0.5)},
    ),
}
_MAX_RANK = 8  # Shorter int64 vectors are axes and shapes, not weights.
_MAX_NODES = 1_000_000  # With every function inlined.
_WEIGHT_INPUTS = {"W": 1, "R": 2, "B": 3, "P": 7}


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
        raise InteropError(
            f"{path} is a truncated or damaged ONNX model. Download or export it again."
        ) from error
    if model.functions:
        _check_inlined_size(path, model)
        model = require("onnx.inliner", "Reading an ONNX model").inline_local_functions(model)
    graphs = list(_graphs(model.graph, None))
    stored = [(scope, *item) for graph, scope in graphs for item in _stored_tensors(graph)]
    check_tensors(path, [(tensor.dims, _itemsize(onnx, path, tensor)) for *_, tensor in stored])
    for scope, name, tensor in stored:
        scope.stored[name] = _to_array(onnx, path, name, tensor)

    description = Description(format="ONNX", layers={})
    cells: dict[Any, Cell] = {}
    for graph, scope in graphs:
        for node in graph.node:
            if not node.op_type.endswith(tuple(_KINDS)):
                continue
            name = node.name or node.op_type.lower()
            name = unused_name(name, description.layers | description.refused)
            if node.op_type in _KINDS and node.domain in ("", "ai.onnx"):
                try:
                    description.layers[name] = _layer(onnx, node, scope, cells)
                except InteropError as error:
                    description.refused[name] = str(error)
                else:
                    description.notes += _notes(name, node, scope)
            else:
                description.refused[name] = (
                    f"{node.domain}.{node.op_type} is not a standard ONNX operator. "
                    "Use the model as it was before it was quantised or optimised."
                )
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
        if count > _MAX_NODES or depth > MAX_NESTING:
            raise InteropError(
                f"{path} has more than {_MAX_NODES:,} nodes or {MAX_NESTING} nested calls, which "
                "are the limits. Export the recurrent part of the model alone."
            )
        for node in nodes:
            bodies = [item.g.node for item in node.attribute if item.HasField("g")]
            bodies.append(functions.get((node.domain, node.op_type), ()))
            pending += [(body, depth + 1) for body in bodies if body]


def _graphs(graph: Any, outer: Scope | None) -> Iterator[tuple[Any, Scope]]:
    """`graph` and the bodies of its If, Loop and Scan nodes."""
    scope = Scope(graph, outer)
    yield graph, scope
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g, scope)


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
        raise InteropError(
            f"The data of {name!r} in {path} is truncated or damaged ({error}). "
            "Download or export the model again."
        ) from error


def _layer(onnx: Any, node: Any, scope: Scope, cells: dict[Any, Cell]) -> Layer:
    kind = _KINDS[node.op_type]
    options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    if "clip" in options:
        raise UnsupportedError(
            "ONNX's clip bounds the inputs of the activations, which jaxrnn's cells cannot do."
        )
    if options.get("input_forget"):
        raise UnsupportedError("input_forget couples two gates, which jaxrnn's cells cannot do.")
    direction = options.get("direction", b"forward")
    if direction not in (b"forward", b"reverse", b"bidirectional"):
        raise UnsupportedError(f"Its direction {direction!r} is not one of ONNX's.")
    count = 1 + (direction == b"bidirectional")
    names = {key: name for key, at in _WEIGHT_INPUTS.items() for name in node.input[at : at + 1]}
    arrays = {key: as_weights(key, scope.value(name)) for key, name in names.items() if name}
    if any(key not in arrays or arrays[key].ndim != 3 for key in "WR"):
        raise InteropError("Its inputs W and R must have three axes. The file is damaged.")
    hidden: int = options.get("hidden_size") or arrays["R"].shape[2]
    rows = gate_count(kind) * hidden
    shapes = {
        "W": (count, rows, arrays["W"].shape[2]),
        "R": (count, rows, hidden),
        "B": (count, 2 * rows),
        "P": (count, 3 * hidden),
    }
    check_shapes("It", arrays, {key: shapes[key] for key in arrays})
    reset_after = kind != "gru" or bool(options.get("linear_before_reset"))
    found = []
    for index, functions in enumerate(_activations(kind, options, count)):
        key = (kind, index, reset_after, functions, *(id(scope.value(names[k])) for k in arrays))
        if key not in cells:
            own = {letter: array[index] for letter, array in arrays.items()}
            cells[key] = _cell(kind, own, functions, reset_after)
        found.append(cells[key])
    scope.mark_used(names[key] for key in arrays)
    if count == 2:
        return Bidirectional(found[0], found[1])
    return Recurrent(found[0], reverse=direction == b"reverse", keep_order=direction == b"reverse")


def _cell(
    kind: Kind, arrays: dict[str, np.ndarray], functions: tuple[str, ...], reset_after: bool
) -> Cell:
    if len(set(functions[1:])) > 1:
        raise UnsupportedError(
            f"It applies {functions[1]} to the candidate and {functions[2]} to the cell state, "
            "and jaxrnn's LSTM has one activation for both."
        )
    bias, peepholes = arrays.get("B"), arrays.get("P")
    return cell_from_rows(
        kind,
        "onnx",
        (arrays["W"], arrays["R"]),
        None if bias is None else (bias[: len(bias) // 2], bias[len(bias) // 2 :]),
        reset_after=reset_after,
        peepholes=None if peepholes is None else peepholes.reshape(3, -1)[[0, 2, 1]],  # From i o f.
        gate_fn="sigmoid" if kind == "simple" else functions[0],
        activation_fn=functions[-1],
    )


def _activations(kind: Kind, options: dict[str, Any], count: int) -> list[tuple[str, ...]]:
    """The names in jaxrnn of each direction's functions."""
    size = len(_DEFAULT_ACTIVATIONS[kind])
    given = [name.decode(errors="replace").lower() for name in options.get("activations", ())]
    given = given or _DEFAULT_ACTIVATIONS[kind] * count
    if len(given) < size * count:
        raise InteropError(f"It names {len(given)} activations and needs {size * count}.")
    # Only the functions that take a value consume one from these lists.
    pools = [iter(options.get(f"activation_{letter}", ())) for letter in ("alpha", "beta")]
    names = []
    for function in given[: size * count]:
        defaults, known = _SCALED_ACTIVATIONS.get(function, ((), {}))
        values = [next(pool, default) for pool, default in zip(pools, defaults, strict=False)]
        matches = [function] if function in _PLAIN_ACTIVATIONS else []
        matches += [name for name in known if np.allclose(values, known[name], rtol=1e-6, atol=0)]
        if not matches:
            raise UnsupportedError(f"jaxrnn has no activation {function!r} with values {values}.")
        names.append(matches[0])
    return [tuple(names[start : start + size]) for start in range(0, len(names), size)]


def _notes(name: str, node: Any, scope: Scope) -> list[str]:
    states = [state for state in node.input[5:7] if state and scope.has_nonzero_source(state)]
    if not states:
        return []
    return [f"{name} starts from the stored state {states}; pass that as initial_carry."]
