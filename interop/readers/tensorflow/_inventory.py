"""Accounts for every weight of a graph: taken by a layer, refused by name, or handed back."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from interop._names import unused_name
from interop.readers._reachable import reachable
from interop.readers.tensorflow._constants import Constants, stored_shape, variable_name
from interop.readers.tensorflow._dataflow import Dataflow, Node, Tensor
from interop.readers.tensorflow._names import CUDNN_BUFFER
from interop.readers.tensorflow._scopes import (
    is_cell_variable,
    layer_scope,
    standard_cell,
    variable_scope,
)
from interop.readers.tensorflow._steps import BLOCK_OPS, Step

_UNKNOWN_CELL = (
    "The graph applies its weights in a way that is not an LSTM, a GRU or a simple RNN of jaxrnn's "
    "(a custom cell, a normalisation, an unknown activation or quantised weights). Write the cell "
    "in Flax; tf.train.load_checkpoint gives its weights."
)
_INDICES = (3, 9)  # In TensorFlow's DataType: int32 and int64.
_CUDNN_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
# What may lie between a stored matrix and the product that applies it.
_WEIGHT_TRANSFORMS = (
    *("Concat", "StridedSlice", "Split", "Cast", "Transpose", "Reshape"),
    *("Dequantize", "FakeQuant", "Mul", "RealDiv", "Select"),
)


class Inventory:
    def __init__(self, flow: Dataflow, constants: Constants) -> None:
        self._flow, self._constants = flow, constants
        self._stored = [node for node in flow.nodes if node.op in ("Const", "VarHandleOp")]
        self._taken: set[Node] = set()
        self._projections = [name for name in map(self._name, self._stored) if _is_projection(name)]
        # Each stored matrix that is multiplied by, and whether that may be in a recurrence.
        self._applied: dict[Node, bool] = {}
        for node in flow.nodes:
            is_product = "MatMul" in node.op or node.op in (*BLOCK_OPS, "Einsum")
            if is_product and not node.in_gradient:
                for source in _weights_behind(node):
                    recurrent = bool(node.loops) or node.op in BLOCK_OPS
                    recurrent |= is_cell_variable(self._name(source))
                    self._applied[source] = self._applied.get(source, False) or recurrent

    def take(self, steps: Iterable[Step]) -> None:
        self._taken |= self._constants.stored_in(w for step in steps for w in step.weights)

    def kernel_name(self, step: Step) -> str:
        return self._name(self._kernel(step))

    def is_standard(self, step: Step) -> bool:
        """Whether a lone step is read as TensorFlow's own cell of that name would apply it."""
        equations = step.equations
        if equations.kind == "gru" or step.anchor.op in BLOCK_OPS:
            return True  # These show which operand is the state.
        bare_sum = equations.kind == "simple" and equations.options["activation_fn"] == "linear"
        if bare_sum or not step.usual_order:
            return False
        scope, kind = standard_cell(self.kernel_name(step)) or ("", None)
        own = {name for name in self._projections if name.startswith(scope)}
        if equations.projection_kernel is None:
            return kind == equations.kind and not own
        applied = map(self._name, self._constants.stored_in(step.weights[-1:]))
        return kind == equations.kind and not own.isdisjoint(applied)

    def refusals(self, reasons: Iterable[tuple[Step, str]]) -> dict[str, str]:
        """By layer, why recurrent weights that no layer took were left."""
        suspects = [(self._kernel(step), reason) for step, reason in reasons]
        suspects += [
            (node, _UNKNOWN_CELL) for node, recurrent in self._applied.items() if recurrent
        ]
        refused: dict[str, str] = {}
        for node, reason in suspects:
            name = layer_scope(self._name(node))
            if node not in self._taken and self._has_value(node) and name not in refused:
                refused[name] = self._missing_beside(node) or reason
        return refused

    def applied_scopes(self) -> set[str]:
        """The `variable_scope`s, in the checkpoint, whose use the graph shows."""
        keys = map(self._constants.keys.get, self._applied)
        return {variable_scope(key) for key in keys if key}

    def cudnn_refusals(self) -> dict[str, str]:
        """By name, the layers that the graph hands to cuDNN."""
        nodes = (node for node in self._flow.nodes if node.op in _CUDNN_OPS)
        return {node.name.rpartition("/")[0] or node.name: CUDNN_BUFFER for node in nodes}

    def unstored(self) -> list[str]:
        """The matrices that the graph applies and the checkpoint lacks."""
        return [node.name for node in self._applied if not self._has_value(node)]

    def other_tensors(self, variables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        taken = {self._constants.keys.get(node) for node in self._taken}
        # The keys of an object checkpoint, such as variables/3, say less than the graph's names.
        names = {key: self._name(node) for node, key in self._constants.keys.items()}
        tensors: dict[str, np.ndarray] = {}
        for key, array in variables.items():
            if key not in taken:
                tensors[unused_name(names.get(key, key), tensors)] = array
        # Freezing turns a variable into a constant and keeps the operation that read it.
        reads = (n for n in self._flow.all_nodes if re.search("/read$|ReadVariableOp", n.name))
        frozen = {tensor.node for node in reads for tensor in node.inputs}
        for node in sorted(self._stored, key=lambda node: node.position):
            if (
                node.op == "Const"
                and node not in self._taken
                and self._is_data(node, node in frozen)
            ):
                value = self._constants.value(Tensor(node))
                if value is not None and (node in frozen or value.any()):
                    tensors[unused_name(node.name, tensors)] = value
        return tensors

    def _is_data(self, constant: Node, was_variable: bool) -> bool:
        """Whether it is more than an axis, a shape, a number in a formula or an initial value."""
        dtype = constant.attribute("value").dtype
        readers = self._flow.consumers(Tensor(constant))
        if readers and all(reader.op.startswith("Assign") for reader in readers):
            return False
        return was_variable or math.prod(stored_shape(constant) or ()) > (
            8 if dtype in _INDICES else 1
        )

    def _has_value(self, node: Node) -> bool:
        return node.op == "Const" or node in self._constants.keys

    def _missing_beside(self, source: Node) -> str | None:
        scope = source.name.rpartition("/")[0]
        beside = (node for node in self._stored if node.name.rpartition("/")[0] == scope)
        missing = [node.name for node in beside if not self._has_value(node)]
        return f"The checkpoint lacks its variables {missing}. Save them too." if missing else None

    def _name(self, source: Node) -> str:
        key = self._constants.keys.get(source, "")
        return key if key and "/.ATTRIBUTES/" not in key else variable_name(source)

    def _kernel(self, step: Step) -> Node:
        sources = self._constants.stored_in(step.weights)
        first = self._constants.stored_in(step.weights[:1])
        return min(
            sources, key=lambda n: (len(stored_shape(n) or ()) != 2, n not in first, n.position)
        )


def _is_projection(name: str) -> bool:
    return bool(re.search(r"/(projection/|W_P(_\d+)?$)", name))


def _weights_behind(product: Node) -> list[Node]:
    """The stored matrices that a product takes as weights, however they are first transformed."""
    weights = product.inputs[2:] if product.op in BLOCK_OPS else product.inputs[1:]

    def back(node: Node) -> Iterable[Node]:
        return (item.node for item in node.inputs if node.op.startswith(_WEIGHT_TRANSFORMS))

    nodes = reachable((weight.node for weight in weights), back)
    matrices = (node for node in nodes if len(stored_shape(node) or ()) == 2)
    return sorted(matrices, key=lambda node: node.position)
