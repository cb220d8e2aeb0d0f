"""Finds the weights of an ONNX node, which exporters often rearrange within the graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from interop._errors import InteropError, UnsupportedError
from interop._limits import check_bytes
from interop.readers._reachable import reachable

_MAX_DEPTH = 64


class Scope:
    """The values that the nodes of one graph can name: its own, then those of the graphs around it.

    Attributes:
        stored: The graph's initialisers and constants.
        used: The names of those that went into a recurrent layer.
    """

    def __init__(self, graph: Any, outer: Scope | None) -> None:
        self.stored: dict[str, np.ndarray] = {}
        self.used: set[str] = set()
        self._outer = outer
        self._producers = {name: node for node in graph.node for name in node.output}
        self._computed: dict[str, np.ndarray] = {}
        self._copies: list[int] = [] if outer is None else outer._copies  # Bytes, model-wide.

    def value(self, name: str, depth: int = 0) -> np.ndarray:
        scope = self._owner(name)
        if scope is None or depth > _MAX_DEPTH:
            raise UnsupportedError(
                f"Its weights depend on {name!r}, which is an input of the model and not stored "
                "in it. Export the model with its parameters."
            )
        if name in scope.stored:
            return scope.stored[name]
        if name not in scope._computed:
            scope._computed[name] = scope._compute(scope._producers[name], name, depth)
        return scope._computed[name]

    def mark_used(self, names: Iterable[str]) -> None:
        for name in reachable(names, self._inputs_of):
            if (scope := self._owner(name)) is not None and name in scope.stored:
                scope.used.add(name)

    def has_nonzero_source(self, name: str) -> bool:
        """Whether `name` is a stored, non-zero tensor, perhaps spread over the batch."""
        for _ in range(_MAX_DEPTH):
            scope = self._owner(name)
            if scope is None:
                return False
            if name in scope.stored:
                return bool(scope.stored[name].any())
            node = scope._producers[name]
            if node.op_type not in ("Expand", "Tile", *_REARRANGEMENTS) or not node.input:
                return False
            name = node.input[0]
        return False

    def _owner(self, name: str) -> Scope | None:
        if name in self.stored or name in self._producers:
            return self
        return self._outer._owner(name) if self._outer else None

    def _inputs_of(self, name: str) -> Iterable[str]:
        scope = self._owner(name)
        return () if scope is None or name in scope.stored else scope._producers[name].input

    def _compute(self, node: Any, name: str, depth: int) -> np.ndarray:
        import onnx

        if node.op_type not in _REARRANGEMENTS:
            raise UnsupportedError(
                f"Its weights are computed by a {node.op_type} node. Export the model "
                "unquantised and with constant folding."
            )
        inputs = [self.value(item, depth + 1) if item else None for item in node.input]
        # Cast may widen its input eightfold; the other operators only move values.
        growth = 8 if node.op_type == "Cast" else 1
        copied = inputs if node.op_type in ("Concat", "Cast", "Reshape") else []
        self._copies[:] = [
            sum(self._copies) + growth * sum(x.nbytes for x in copied if x is not None)
        ]
        check_bytes("The model", sum(self._copies))
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        if "to" in options:
            options["to"] = onnx.helper.tensor_dtype_to_np_dtype(options["to"])
        if node.op_type == "Split":
            options |= {"index": list(node.output).index(name), "num_outputs": len(node.output)}
        try:
            return _REARRANGEMENTS[node.op_type](*inputs, **options)
        except (ValueError, TypeError, IndexError) as error:
            raise InteropError(f"Its {node.op_type} node is not valid ({error}).") from error


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[at], ends[at], None if steps is None else steps[at])
    return x[tuple(index)]


def _split(x: Any, split: Any = None, *, axis: int = 0, index: int, num_outputs: int) -> Any:
    return np.split(x, num_outputs if split is None else np.cumsum(split)[:-1], axis)[index]


def _reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([size if size or allowzero else x.shape[at] for at, size in enumerate(shape)])


# Parameters carry ONNX's names, as an operand is an attribute in old opsets and an input in new.
_REARRANGEMENTS: dict[str, Any] = {
    "Identity": lambda x: x,
    "Constant": lambda value_ints: np.array(value_ints),
    "Cast": lambda x, to, **_: x.astype(to),
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
}
