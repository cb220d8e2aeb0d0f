"""The values of a graph's constants and variables, and of what is computed from them alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from interop._errors import InteropError
from interop._extras import require
from interop._limits import check_bytes
from interop.readers._reachable import reachable
from interop.readers.tensorflow._dataflow import Dataflow, Node, Tensor

_NOT_NUMBERS = (7, 20, 21)  # In TensorFlow's DataType: string, resource and variant.
_LARGE_MATRIX = 1 << 16  # Elements. No bias, axis or rate is computed from one.


class Constants:
    """Evaluates tensors with NumPy. Equal computations give the same array, so sharing shows.

    Attributes:
        keys: The checkpoint key of each variable that the checkpoint holds.
    """

    def __init__(self, flow: Dataflow, stored: Mapping[str, np.ndarray], restore_op: str) -> None:
        self.keys: dict[Node, str] = {}
        self._values: dict[Tensor, np.ndarray] = {}
        self._results: dict[Hashable, np.ndarray] = {}
        self._bytes = sum(array.nbytes for array in stored.values())
        self._known: set[Node] = set()
        self._large: set[Node] = set()
        restored = _restored_from(flow, restore_op)
        for node in flow.nodes:
            if node.op == "VarHandleOp":
                places = [*restored.get(node, ()), (variable_name(node), "")]
                if place := next((place for place in places if place[0] in stored), None):
                    self.keys[node] = place[0]
                    self._values[Tensor(node)] = _part(node, stored[place[0]], place[1])
                    self._known.add(node)
            elif node.op == "Const":
                if node.attribute("value").dtype not in _NOT_NUMBERS:
                    self._known.add(node)
            elif node.op in _OPERATIONS and all(item.node in self._known for item in node.inputs):
                self._known.add(node)
            shape = stored_shape(node) or ()
            large = len(shape) > 1 and math.prod(shape) > _LARGE_MATRIX
            if large or any(item.node in self._large for item in node.inputs):
                self._large.add(node)

    def value(self, tensor: Tensor) -> np.ndarray | None:
        if tensor.node not in self._known:
            return None
        if tensor not in self._values:
            self._values[tensor] = self._compute(tensor)
        return self._values[tensor]

    def vector(self, tensor: Tensor) -> np.ndarray | None:
        """A constant of at most one row. Asking does not copy the weights that a graph decays."""
        value = None if tensor.node in self._large else self.value(tensor)
        if value is None or value.ndim > 2 or (value.ndim == 2 and len(value) > 1):
            return None
        return value.ravel()

    def scalar(self, tensor: Tensor) -> float | None:
        value = self.vector(tensor)
        return None if value is None or value.size != 1 else float(value[0])

    def integers(self, tensor: Tensor) -> list[int] | None:
        value = self.vector(tensor)
        return None if value is None else value.tolist()

    def equals(self, tensor: Tensor, number: float) -> bool:
        value = self.scalar(tensor)
        return value is not None and math.isclose(value, number, rel_tol=1e-6)

    def stored_in(self, tensors: Iterable[Tensor]) -> set[Node]:
        """The variables and constants from which `tensors` are computed."""
        nodes = reachable((item.node for item in tensors), lambda n: (i.node for i in n.inputs))
        return {node for node in nodes if node.op in ("Const", "VarHandleOp")}

    def _compute(self, tensor: Tensor) -> np.ndarray:
        node = tensor.node
        if node.op == "Const":
            tf, proto = require("tensorflow", "Reading a graph"), node.attribute("value")
            # One value may stand for all the elements of a huge shape.
            self._spend(math.prod(stored_shape(node) or ()) * tf.as_dtype(proto.dtype).size)
            if content := proto.tensor_content:  # make_ndarray would copy it once more.
                dtype = tf.as_dtype(proto.dtype).as_numpy_dtype
                return np.frombuffer(content, dtype).reshape(stored_shape(node) or ())
            return tf.make_ndarray(proto)
        inputs: list[Any] = [self.value(item) for item in node.inputs]
        options = [(key, node.attribute(key)) for key in _OPTIONS]
        key = (node.op, tensor.port, _squeezed_axes(node), *options, *map(array_identity, inputs))
        if key not in self._results:
            self._spend(_new_bytes(node.op, inputs))
            with np.errstate(all="ignore"):
                self._results[key] = np.asarray(_OPERATIONS[node.op](tensor, *inputs))
        return self._results[key]

    def _spend(self, count: int) -> None:
        self._bytes += max(count, 0)
        check_bytes("The graph", self._bytes)


def array_identity(array: np.ndarray | None) -> Hashable:
    """Equal for the same part of the same matrix, and for vectors and scalars of equal value."""
    if array is None:
        return None
    if array.ndim < 2:
        return array.shape, array.dtype, array.tobytes()
    return array.ctypes.data, array.shape, array.strides


def stored_shape(node: Node) -> list[int] | None:
    """Of a constant or a variable."""
    if node.op not in ("Const", "VarHandleOp"):
        return None
    shape = node.attribute("value").tensor_shape if node.op == "Const" else node.attribute("shape")
    return None if shape is None else [dimension.size for dimension in shape.dim]


def variable_name(node: Node) -> str:
    return node.attribute("shared_name", b"").decode(errors="replace") or node.name


def _restored_from(flow: Dataflow, restore_op: str) -> dict[Node, list[tuple[str, str]]]:
    """The keys and slices that savers restore each variable from, the file's own saver first."""
    ends = [node for node in flow.all_nodes if node.name == restore_op]
    own = reachable(ends, lambda node: node.controls)
    places: dict[Node, list[tuple[str, str]]] = {}
    assignments = [node for node in flow.nodes if node.op in ("Assign", "AssignVariableOp")]
    for node in sorted(assignments, key=lambda node: node not in own):
        variable, value = node.inputs
        if value.op in ("RestoreV2", "RestoreSlice"):
            key, part = (item.node.attribute("value").string_val for item in value.inputs[1:3])
            # A constant leaves out the repeats of its last string, and an empty one altogether.
            texts = [
                items[min(value.port, len(items) - 1)] if items else b"" for items in (key, part)
            ]
            places.setdefault(variable.node, []).append((texts[0].decode(), texts[1].decode()))
    return places


def _part(variable: Node, array: np.ndarray, part: str) -> np.ndarray:
    """A shard is written as the whole shape and then `start,size` or `-` for each axis."""
    if part:
        spans = [span.partition(",") for span in part.split()[-1].split(":")]
        array = array[
            tuple(slice(int(a), int(a) + int(n)) if n else slice(None) for a, _, n in spans)
        ]
    declared = stored_shape(variable)
    if declared and -1 not in declared and tuple(declared) != array.shape:
        raise InteropError(
            f"The graph's variable {variable.name} has shape {tuple(declared)}, and the "
            f"checkpoint's has {array.shape}. Use the graph that was saved with this checkpoint."
        )
    return array


def _new_bytes(op: str, inputs: list[np.ndarray]) -> int:
    if op in ("Add", "Sub", "Mul", "RealDiv"):
        return math.prod(np.broadcast_shapes(*(item.shape for item in inputs))) * inputs[0].itemsize
    if op == "Range":
        start, stop, step = map(float, inputs)
        return 8 * math.ceil((stop - start) / step)
    copies = op in ("ConcatV2", "Concat", "Pack", "Cast", "Neg", "Reshape")
    return sum(item.nbytes for item in inputs) if copies else 0


def strided_index(node: Node, begin: Any, end: Any, strides: Any) -> tuple[Any, ...]:
    """The NumPy index that a `StridedSlice` applies."""
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        masks = {name for name in _MASKS if node.attribute(f"{name}_mask", 0) >> axis & 1}
        whole = slice(None if "begin" in masks else start, None if "end" in masks else stop, step)
        special = {"ellipsis": ..., "new_axis": None, "shrink_axis": start}
        index.append(next((special[name] for name in special if name in masks), whole))
    return tuple(index)


def split_bounds(sizes: list[int], total: int) -> list[int]:
    """Where the pieces of a `SplitV` start and end; a size of -1 takes what is left."""
    return [
        0,
        *np.cumsum([total - sum(sizes) - 1 if size < 0 else size for size in sizes]).tolist(),
    ]


def _split_v(tensor: Tensor, value: Any, sizes: Any, axis: Any) -> Any:
    bounds = split_bounds(sizes.tolist(), value.shape[int(axis)])
    return np.split(value, bounds[1:-1], int(axis))[tensor.port]


def _slice(_: Tensor, value: Any, begin: Any, size: Any) -> Any:
    spans = zip(begin, size, strict=True)
    return value[
        tuple(slice(start, None if count < 0 else start + count) for start, count in spans)
    ]


def _squeezed_axes(node: Node) -> tuple[int, ...] | None:
    return tuple(getattr(node.attribute("squeeze_dims"), "i", ())) or None


def _cast(tensor: Tensor, value: Any) -> Any:
    dtype = require("tensorflow", "Reading a graph").as_dtype(tensor.node.attribute("DstT"))
    return value.astype(dtype.as_numpy_dtype)


_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
_OPTIONS = ("axis", "num_split", "DstT", *(f"{name}_mask" for name in _MASKS))
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "RealDiv": lambda _, a, b: a / b,
    "Neg": lambda _, a: -a,
    "Reciprocal": lambda _, a: 1 / a,
    "Cast": _cast,
    "Range": lambda _, start, stop, step: np.arange(start, stop, step, dtype=start.dtype),
    "Reshape": lambda _, a, shape: a.reshape(shape),
    "Squeeze": lambda t, a: a.squeeze(_squeezed_axes(t.node)),
    "ExpandDims": lambda _, a, axis: np.expand_dims(a, axis.item()),
    "Transpose": lambda _, a, order: a.transpose(order),
    "ConcatV2": lambda _, *items: np.concatenate(items[:-1], int(items[-1])),
    "Concat": lambda _, axis, *items: np.concatenate(items, int(axis)),
    "Pack": lambda t, *items: np.stack(items, t.node.attribute("axis", 0)),
    "Unpack": lambda t, a: np.moveaxis(a, t.node.attribute("axis", 0), 0)[t.port],
    "Split": lambda t, axis, a: np.split(a, t.node.attribute("num_split"), int(axis))[t.port],
    "SplitV": _split_v,
    "Slice": _slice,
    "StridedSlice": lambda t, a, *bounds: a[strided_index(t.node, *bounds)],
}
