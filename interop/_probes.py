"""Seeded inputs for comparing two implementations, and the measure of their difference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from interop._errors import UnsupportedError
from interop._graph import Graph, Operation
from interop._parts import in_features, is_time_major

TOLERANCE = 1e-4  # Rounding in float32 stays well below this, and a wrong equation well above.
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


def draw(
    ports: Sequence[Port],
    rng: np.random.Generator,
    batch: int = BATCH,
    steps: int = STEPS,
    *,
    padded: bool = True,
) -> list[np.ndarray]:
    """One array for each port. If `padded`, all rows but the first are shorter, or have holes."""
    batch = next((p.shape[p.time_major] for p in ports if p.shape[p.time_major]), None) or batch
    sequences = [port.sized(batch, steps) for port in ports if len(port.shape) > 1]
    longest = sequences[0][not ports[0].time_major] if sequences else steps
    arrays = []
    for port in ports:
        shape = port.sized(batch, steps)
        if port.role == "lengths":
            array = ragged_lengths(batch, longest) if padded else np.full(batch, longest)
        elif port.role == "mask" or port.dtype == "bool":
            array = ~_holes(shape) if padded else np.ones(shape)
        elif port.bound is not None or np.dtype(port.dtype).kind in "iu":
            bound = port.bound or 2
            array = rng.integers(int(port.padding == 0 and bound > 1), bound, shape)
        else:
            array = rng.standard_normal(shape)
        if padded and port.padding is not None:
            array[_holes(shape[: None if port.bound else -1])] = port.padding
        arrays.append(array.astype(port.dtype))
    return arrays


def ragged_lengths(batch: int, steps: int) -> np.ndarray:
    """The first row is whole and none is empty."""
    return (steps - (np.arange(batch) * 2) % steps).astype(np.int32)


def length_mask(lengths: np.ndarray, steps: int) -> np.ndarray:
    return np.arange(steps) < lengths[:, None]


def _holes(shape: tuple[int, ...]) -> np.ndarray:
    """Padding at the end of the second row, and at the start and in the middle of the third."""
    holes = np.zeros(shape, bool)
    if len(shape) > 1 and shape[-1] > 3:
        holes[1 % len(holes), ..., -2:] = True
        holes[2 % len(holes), ..., [0, shape[-1] // 2]] = True
    return holes


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest absolute difference, divided by the largest expected value if that is above 1.

    It is infinite for other shapes, for a NaN on one side only, and if nothing is finite.
    """
    if not expected or [np.shape(a) for a in actual] != [np.shape(e) for e in expected]:
        return math.inf
    largest = 0.0
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (np.asarray(array, np.float64) for array in pair)
        finite = np.isfinite(theirs)
        if not finite.any() or not np.array_equal(finite, np.isfinite(ours)):
            return math.inf
        scale = max(1.0, np.abs(theirs[finite]).max())
        largest = max(largest, float(np.abs(ours[finite] - theirs[finite]).max() / scale))
    return largest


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


def why_it_cannot_run(graph: Graph) -> str | None:
    """The layer that keeps a whole model from giving results that can be compared, and why."""
    for operation in graph.unrunnable():
        return f"{operation.name!r} ({operation.options['reason']})"
    nested = [one.inner for one in graph.operations() if isinstance(one.inner, Graph)]
    for node in (node for part in (graph, *nested) for node in part.nodes):
        if node.training:
            return f"{node.operation.name!r} (it is called with training=True, so it is random)"
    return None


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
