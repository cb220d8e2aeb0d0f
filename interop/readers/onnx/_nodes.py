"""The LSTM, GRU and RNN nodes of an ONNX model as layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from interop._description import Bidirectional, Cell, Kind, Layer, Recurrent
from interop._errors import InteropError, UnsupportedError
from interop._gates import gate_count
from interop._names import unused_name
from interop.readers._cells import as_weights, cell_from_rows, check_shapes
from interop.readers.onnx._constants import Scope

STANDARD_DOMAINS = ("", "ai.onnx")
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
_WEIGHT_INPUTS = {"W": 1, "R": 2, "B": 3, "P": 7}


def graphs_in(graph: Any, outer: Scope | None = None) -> Iterator[tuple[Any, Scope]]:
    """`graph` and the bodies of its If, Loop and Scan nodes."""
    scope = Scope(graph, outer)
    yield graph, scope
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g, scope)


def recurrent_nodes(graphs: Iterable[tuple[Any, Scope]]) -> dict[str, tuple[Any, Scope]]:
    """By the name of its layer, each node that is or resembles an RNN, a GRU or an LSTM."""
    found: dict[str, tuple[Any, Scope]] = {}
    for graph, scope in graphs:
        for node in graph.node:
            if node.op_type.endswith(tuple(_KINDS)):
                found[unused_name(node.name or node.op_type.lower(), found)] = node, scope
    return found


def read_node(onnx: Any, node: Any, scope: Scope, cells: dict[Any, Cell]) -> Layer:
    """`cells` holds those read so far, so that nodes which share weights share a cell."""
    if node.op_type not in _KINDS or node.domain not in STANDARD_DOMAINS:
        raise UnsupportedError(
            f"{node.domain}.{node.op_type} is not a standard ONNX operator. "
            "Use the model as it was before it was quantised or optimised."
        )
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
