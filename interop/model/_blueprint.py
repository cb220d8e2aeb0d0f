"""All of a model but its parameters, as JSON and as a value that `jax.jit` can compare."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import jax
import numpy as np

from interop._graph import Graph, Input, Node, Operation, Ref
from interop._parts import cells_of
from interop._source import Assumption, Description


class Blueprint:
    """Immutable.

    Attributes:
        config: JSON values.
        tensors: Those that are no parameter of the model.
        graph: Its operations hold neither weights nor layers.
        shapes: The shape and dtype of each weight of each operation that can run.
    """

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
        self._text = json.dumps(config, default=lambda value: np.asarray(value).tolist())
        self.config = json.loads(self._text)
        self.tensors = dict(tensors)
        entries = {entry["name"]: entry for entry in self.config["operations"]}
        self.shapes = {name: entry["weights"] for name, entry in entries.items()}
        self.graph = _graph_of(self.config["graph"], entries, {}) if self.config["graph"] else None
        self.assumptions = [Assumption(**entry) for entry in self.config["assumptions"]]

    @classmethod
    def of(cls, description: Description) -> Blueprint:
        graph = description.graph
        operations = [] if graph is None else graph.operations()
        parameters = {
            f"{operation.name}/{name}"
            for operation in operations
            for name in operation.weights
            if operation.kind != "unrunnable"
        }
        config = {
            "format": description.format,
            "graph": None if graph is None else _graph_config(graph),
            "operations": [_operation_config(operation) for operation in operations],
            "tensor_names": list(description.tensors),
            "skipped": description.skipped,
            "refused": description.refused,
            "notes": description.notes + _precision_notes(description),
            "assumptions": [asdict(assumption) for assumption in description.assumptions],
        }
        tensors = {name: one for name, one in description.tensors.items() if name not in parameters}
        return cls(config, tensors)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Blueprint)
            and self._text == other._text
            and all(_same(array, other.tensors[name]) for name, array in self.tensors.items())
        )

    def __repr__(self) -> str:
        return f"Blueprint({self.config['format']!r})"


def with_operations(graph: Graph, fill: Callable[[Operation], Operation]) -> Graph:
    """`graph` with `fill` applied once to each operation, inner ones first."""
    done: dict[Operation, Operation] = {}

    def visit(part: Any) -> Any:
        if isinstance(part, Graph):
            nodes = tuple(replace(node, operation=visit(node.operation)) for node in part.nodes)
            return replace(part, nodes=nodes)
        if part is not None and part not in done:
            done[part] = fill(replace(part, inner=visit(part.inner)))
        return done.get(part)

    return visit(graph)


def _precision_notes(description: Description) -> list[str]:
    dtypes = {c.kernel.dtype for layer in description.layers.values() for c in cells_of(layer)}
    if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes):
        return ["Its float64 weights are held as float32, since JAX's x64 mode is off."]
    return []


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _shallow(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _graph_config(graph: Graph) -> dict[str, Any]:
    nodes = [_shallow(node) | {"operation": node.operation.name} for node in graph.nodes]
    return _shallow(graph) | {"inputs": [asdict(one) for one in graph.inputs], "nodes": nodes}


def _operation_config(operation: Operation) -> dict[str, Any]:
    inner: Any = operation.inner
    if inner is not None:
        inner = _graph_config(inner) if isinstance(inner, Graph) else inner.name
    weights = {name: [array.shape, array.dtype.name] for name, array in operation.weights.items()}
    return _shallow(operation) | {"weights": weights, "layer": None, "inner": inner}


def _graph_of(config: Any, entries: Mapping[str, Any], made: dict[str, Operation]) -> Graph:
    def operation(name: str) -> Operation:
        if name not in made:
            inner = entries[name]["inner"]
            if inner is not None:
                nested = isinstance(inner, Mapping)
                inner = _graph_of(inner, entries, made) if nested else operation(inner)
            made[name] = Operation(**entries[name] | {"weights": {}, "inner": inner})
        return made[name]

    def refs(pairs: Any) -> Any:
        return tuple(None if pair is None else Ref(*pair) for pair in pairs)

    def node(entry: dict[str, Any]) -> Node:
        tensors = {key: refs(entry[key]) for key in ("inputs", "initial_state", "masks")}
        return Node(**{**entry, **tensors, "operation": operation(entry["operation"])})

    inputs = tuple(
        Input(one["name"], None if one["shape"] is None else tuple(one["shape"]), one["dtype"])
        for one in config["inputs"]
    )
    parts = {"nodes": tuple(map(node, config["nodes"])), "outputs": refs(config["outputs"])}
    return Graph(**config | parts | {"inputs": inputs})
