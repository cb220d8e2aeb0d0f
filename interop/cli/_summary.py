"""What `jaxrnn inspect` shows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from interop._description import Bidirectional, Cell, Dropout, Layer, Recurrent, Residual
from interop._destinations import TITLES
from interop._graph import Graph, Operation
from interop._keras_words import CLASS_NAMES
from interop._parts import arrays_of, cells_of, hidden_features, in_features, is_time_major, walk
from interop._source import Description
from interop.cli._terminal import in_command_terms, say, table

_MOST_TENSORS = 20
_FLAGS = ("return_sequences", "return_state", "stateful")


def summarise(description: Description, *, native: bool) -> dict[str, Any]:
    """As JSON values. The description of a `native` file keeps the format that it came from."""
    graph = description.graph
    calls = {one.name: one for one in graph.operations()} if graph else {}
    converted = native and not description.format.startswith(TITLES["jaxrnn"])
    return {
        "format": TITLES["jaxrnn"] if converted else description.format,
        "converted_from": description.format if converted else None,
        "layers": [_layer(name, one, calls.get(name)) for name, one in description.layers.items()],
        "model": graph and _model(graph),
        "refused": description.refused,
        "assumptions": [asdict(assumption) for assumption in description.assumptions],
        "tensors": {name: list(array.shape) for name, array in description.tensors.items()},
        "skipped": description.skipped,
        "notes": description.notes,
    }


def show(summary: dict[str, Any]) -> None:
    original = summary["converted_from"]
    say(f"Format: {summary['format']}" + (f", converted from {original}" if original else ""))
    header = "Layer", "Cell", "Input", "Hidden", "Parameters", "Options"
    table(header, [row for layer in summary["layers"] for row in _rows(layer)])
    if model := summary["model"]:
        operations = [
            (o["name"], o["kind"], _options(_own_options(o))) for o in model["operations"]
        ]
        if operations:
            table(("Other layer", "Kind", "Options"), operations)
        inputs = ", ".join(f"{one['name']} {one['shape']}" for one in model["inputs"])
        say("", f"The whole model {'runs' if model['runs'] else 'CANNOT run'}. Inputs: {inputs}.")
    elif tensors := list(summary["tensors"].items()):
        table(("Other tensor", "Shape"), tensors[:_MOST_TENSORS])
        if len(tensors) > _MOST_TENSORS:
            say(f"... and {len(tensors) - _MOST_TENSORS} more; --json lists them all.")
    if summary["assumptions"]:
        origins = {True: "you", False: "the writer's default"}
        rows = [
            (*(a[k] for k in ("layer", "option", "value")), origins[a["given"]])
            for a in summary["assumptions"]
        ]
        table(("Layer", "Not recorded", "Assumed", "From"), rows)
        if not original and not all(assumption["given"] for assumption in summary["assumptions"]):
            say("", "To convert it, give --architecture, --set NAME=VALUE or --assume-defaults.")
    say(*remarks(summary["refused"], summary["notes"]))
    if summary["skipped"] and not original:
        say(f"{len(summary['skipped'])} tensors that only training needs were not read.")


def remarks(refused: dict[str, str], notes: list[str]) -> list[str]:
    lines = [f"Not loaded: {name!r}: {why}" for name, why in refused.items()]
    return [in_command_terms(line) for line in (*lines, *notes)]


def _layer(name: str, layer: Layer, call: Operation | None) -> dict[str, Any]:
    options: dict[str, Any] = {flag: True for flag in _FLAGS if call and call.options.get(flag)}
    if is_time_major(layer):
        options["time_major"] = True
    cells = []
    for part in walk(layer):
        if isinstance(part, Bidirectional):
            options |= {"bidirectional": True, "merge_fn": part.merge}
        elif isinstance(part, Recurrent) and part.reverse:
            options |= {"reverse": True, "keep_order": part.keep_order}
        elif isinstance(part, Residual | Dropout):
            options[type(part).__name__.lower()] = True
        elif isinstance(part, Cell):
            cells.append(_cell(part))
    parameters = sum(array.size for cell in set(cells_of(layer)) for array in arrays_of(cell))
    return {
        "name": name,
        "parameters": parameters,
        "frozen": _is_frozen(call),
        "options": options,
        "cells": cells,
    }


def _is_frozen(call: Operation | None) -> bool:
    return call is not None and not call.trainable and bool(call.weights or call.layer)


def _cell(cell: Cell) -> dict[str, Any]:
    projection = cell.projection_kernel
    options = {
        "activation_fn": cell.activation_fn,
        "gate_fn": None if cell.kind == "simple" else cell.gate_fn,
        "reset_after": cell.reset_after if cell.kind == "gru" else None,
        "use_bias": None if cell.bias is not None else False,
        "use_peepholes": True if cell.peepholes is not None else None,
        "projection_features": None if projection is None else projection.shape[1],
        "cell_clip": cell.cell_clip,
        "projection_clip": cell.projection_clip,
    }
    return {
        "kind": CLASS_NAMES[cell.kind],
        "in_features": in_features(cell),
        "hidden_features": hidden_features(cell),
        "options": {name: value for name, value in options.items() if value is not None},
    }


def _model(graph: Graph) -> dict[str, Any]:
    return {
        "name": graph.name,
        "runs": not graph.unrunnable(),
        "inputs": [asdict(one) for one in graph.inputs],
        "operations": [
            {"name": one.name, "kind": one.kind, "frozen": _is_frozen(one), "options": one.options}
            for one in graph.operations()
            if one.layer is None
        ],
    }


def _rows(layer: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """One for each cell; the first also has what belongs to the layer."""
    for position, cell in enumerate(layer["cells"]):
        name, parameters = ("", "") if position else (layer["name"], f"{layer['parameters']:,}")
        options = _options(cell["options"] | ({} if position else _own_options(layer)))
        yield name, cell["kind"], cell["in_features"], cell["hidden_features"], parameters, options


def _own_options(entry: dict[str, Any]) -> dict[str, Any]:
    return entry["options"] | {"frozen": entry["frozen"] or None}


def _options(options: dict[str, Any]) -> str:
    shown = {name: value for name, value in options.items() if value is not None}
    return ", ".join(name if value is True else f"{name}={value}" for name, value in shown.items())
