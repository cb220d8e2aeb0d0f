"""The inputs of a layer or a model: their shapes, and what their values mean."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from interop._description import Layer
from interop._errors import UnsupportedError
from interop._graph import Graph, Operation
from interop._parts import cells_of, in_features, is_time_major

BATCH, STEPS = 3, 7
_MOST_STEPS = 4096


@dataclass(frozen=True)
class Port:
    """One input of a function.

    Attributes:
        shape: None stands for the batch and for time.
        bound: Token ids lie below this.
        padding: The value that marks a step as padding, if any does.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: str = "float32"
    role: Literal["values", "lengths", "mask"] = "values"
    time_major: bool = False
    bound: int | None = None
    padding: float | None = None

    def sized(self, batch: Any, steps: Any) -> tuple[Any, ...]:
        free = (batch if axis == self.time_major else steps for axis in range(len(self.shape)))
        return tuple(size or default for size, default in zip(self.shape, free, strict=True))


LENGTHS = Port("lengths", (None,), "int32", role="lengths")


def layer_port(name: str, layer: Layer) -> Port:
    dtype = cells_of(layer)[0].kernel.dtype.name
    return Port(name, (None, None, in_features(layer)), dtype, time_major=is_time_major(layer))


def graph_ports(graph: Graph) -> list[Port]:
    """The inputs of a whole model, with what its layers say about their shapes and values."""
    ports = []
    for position, declared in enumerate(graph.inputs):
        users = list(_first_users(graph, {position}))
        shape = declared.shape
        if shape is None or (len(shape) > 2 and shape[-1] is None):
            shape = _implied_shape(declared.name, shape, users)
        port = Port(declared.name, shape, declared.dtype)
        if len(shape) == 1 and "len" in port.name and port.dtype.startswith("int"):
            port = replace(port, role="lengths")
        for user in users:
            if user.kind == "embedding":
                bound = min(port.bound or math.inf, len(user.weights["embeddings"]))
                port = replace(port, bound=int(bound))
            if user.options.get("mask_zero") or user.kind == "masking":
                port = replace(port, padding=user.options.get("mask_value", 0))
            if user.layer is not None and is_time_major(user.layer):
                port = replace(port, time_major=True)
        ports.append(port)
    return ports


def enough_steps(graph: Graph) -> int:
    """A length that leaves several steps after the model's convolutions, pools and crops."""
    steps = STEPS
    for operation in reversed(graph.operations()):
        options = operation.options
        if operation.kind == "conv":
            reach = len(operation.weights["kernel"]) * options["dilation_rate"][0]
            steps = steps * options["strides"][0] + reach
        elif operation.kind == "pool":
            steps = steps * options["strides"][0] + options["pool_size"][0]
        elif operation.kind == "crop":
            steps += sum(options["widths"][0])
    return min(steps, _MOST_STEPS)


def _first_users(graph: Graph, sources: set[int]) -> Iterator[Operation]:
    """The operations that see these inputs before any weights have changed them."""
    reached = set(sources)
    for position, node in enumerate(graph.nodes, len(graph.inputs)):
        given = {index for index, ref in enumerate(node.inputs) if ref.source in reached}
        if not given:
            continue
        operation = node.operation
        while isinstance(operation.inner, Operation):
            operation = operation.inner
        if isinstance(operation.inner, Graph):
            yield from _first_users(operation.inner, given)
            continue
        yield operation
        if not operation.weights and operation.layer is None:
            reached.add(position)


def _implied_shape(
    name: str, shape: tuple[int | None, ...] | None, users: list[Operation]
) -> tuple[int | None, ...]:
    leading = (None, None) if shape is None else shape[:-1]
    for user in users:
        if user.kind == "embedding":
            return shape or leading
        if user.layer is not None:
            return (*leading, in_features(user.layer))
        if "kernel" in user.weights:
            return (*leading, user.weights["kernel"].shape[-2] * user.options.get("groups", 1))
    if shape is None:
        raise UnsupportedError(
            f"The model does not record the shape of its input {name!r}. "
            "Build it in Keras with an input shape, and save it again."
        )
    return shape


def structs(ports: Sequence[Port], batch: Any, steps: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(port.sized(batch, steps), port.dtype) for port in ports]
