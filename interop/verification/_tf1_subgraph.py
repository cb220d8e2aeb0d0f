"""Copies the part of a file's graph that lies between given tensors, if it is safe to run.

The operations are the file's own. Only devices and private attributes are cleared, variables get
their values from placeholders, and dropout is switched off.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from interop._extras import require
from interop.readers._reachable import reachable
from interop.readers.tensorflow._dataflow import SHAPE_OPS, Node, Tensor
from interop.readers.tensorflow._inline import CALLS, operation_definition
from interop.readers.tensorflow._patterns import Dropped

# These touch nothing but the session's own memory.
ALLOWED_OPS = frozenset(
    """
    Abs Add AddN AddV2 All Any Assert BiasAdd BiasAddV1 BlockLSTM BlockLSTMV2 BroadcastGradientArgs
    BroadcastTo Cast CheckNumerics ClipByValue Concat ConcatV2 Const Div Elu EmptyTensorList
    EnsureShape Enter Equal Exit Exp ExpandDims FakeParam Fill Floor FloorDiv FloorMod GRUBlockCell
    Gather GatherNd GatherV2 Greater GreaterEqual Identity IdentityN If Inv LSTMBlockCell LeakyRelu
    Less LessEqual LogSoftmax LogicalAnd LogicalNot LogicalOr LoopCond MatMul Max Maximum Merge Min
    Minimum Mul Neg NextIteration NoOp NotEqual OnesLike OptionalFromValue OptionalNone Pack
    PartitionedCall Placeholder PlaceholderWithDefault PreventGradient Prod RandomUniform Range Rank
    ReadVariableOp RealDiv Reciprocal Relu Relu6 Reshape Reverse ReverseSequence ReverseV2 Select
    SelectV2 Selu Shape ShapeN Sigmoid Sign Size Slice Snapshot Softmax Softplus Softsign Split
    SplitV Squeeze StatefulPartitionedCall StatelessIf StatelessRandomGetKeyCounter
    StatelessRandomUniformV2 StatelessWhile StopGradient StridedSlice Sub Sum Switch Tanh
    TensorArrayGatherV3 TensorArrayReadV3 TensorArrayScatterV3 TensorArraySizeV3 TensorArrayV3
    TensorArrayGatherV2 TensorArrayReadV2 TensorArrayScatterV2 TensorArraySizeV2 TensorArrayV2
    TensorArrayWriteV2
    TensorArrayWriteV3 TensorListElementShape TensorListFromTensor TensorListGetItem
    TensorListLength TensorListPushBack TensorListReserve TensorListSetItem TensorListStack Tile
    Transpose Unpack VarHandleOp Variable VariableV2 While ZerosLike
    """.split()  # noqa: SIM905
)


class CannotRunError(Exception):
    """The message completes "The layer's graph was not run because ..."."""


class Subgraph:
    """
    Attributes:
        graph_def: The copy. The tensor given for each of `cuts` is a placeholder in it.
        variables: The nodes that need values. Each is, or is assigned from, `<name>/value`.
        placeholders: The file's own placeholders that the copy still has.
    """

    def __init__(
        self,
        source: Any,
        results: Iterable[Tensor],
        cuts: Iterable[Tensor],
        dropouts: Mapping[Tensor, Dropped],
        *,
        cut_forbidden: bool = False,
    ) -> None:
        self._tf = require("tensorflow", "Running a graph")
        self.graph_def = self._tf.compat.v1.GraphDef(versions=source.versions)
        self.variables: list[Node] = []
        self.placeholders: list[Node] = []
        self._functions = {item.signature.name: item for item in source.library.function}
        self._dropouts = {tensor.node: item for tensor, item in dropouts.items() if item.scaled}
        self._cut_forbidden = cut_forbidden
        self._numbers: dict[Node, int] = {}
        self._cuts: dict[Tensor, str] = {}
        for tensor in cuts:
            self._cut(_in_file(tensor))
        starts = [_in_file(tensor) for tensor in results]
        nodes = reachable((t.node for t in starts if not self._is_cut(t)), self._needs)
        called = [name for node in nodes for name in _functions_of(node.definition)]
        for node in sorted(nodes, key=lambda node: node.position):
            self._copy_node(node)
        for name in sorted(reachable(called, self._calls)):
            self._copy_function(name)

    def name(self, tensor: Tensor) -> str:
        """What the copy calls a tensor of the file's graph."""
        return self._reference(_in_file(tensor))

    def node_name(self, node: Node) -> str:
        # Numbers, because the names of inlined functions need be neither valid nor distinct.
        return f"n{self._numbers.setdefault(node, len(self._numbers))}"

    def _reference(self, tensor: Tensor) -> str:
        return (
            f"{self._cuts[tensor]}:0"
            if self._is_cut(tensor)
            else f"{self.node_name(tensor.node)}:{tensor.port}"
        )

    def _is_cut(self, tensor: Tensor) -> bool:
        if self._cut_forbidden and not self._is_allowed(tensor.node.definition):
            self._cut(tensor)
        return tensor in self._cuts

    def _is_allowed(self, definition: Any) -> bool:
        names = reachable(_functions_of(definition), self._calls)
        inner = [node for name in names for node in self._functions[name].node_def]
        return all(item.op in ALLOWED_OPS for item in (definition, *inner))

    def _cut(self, tensor: Tensor) -> None:
        if tensor not in self._cuts:
            self._cuts[tensor] = f"cut{len(self._cuts)}"
            placeholder = self._placeholder(self._cuts[tensor], _dtype(tensor))
            for key in ("_output_shapes", "output_shapes") if self._cut_forbidden else ():
                shapes = getattr(tensor.node.attribute(key), "shape", ())
                if tensor.port < len(shapes):
                    placeholder.attr["shape"].shape.CopyFrom(shapes[tensor.port])

    def _placeholder(self, name: str, dtype: int) -> Any:
        placeholder = self.graph_def.node.add(name=name, op="Placeholder")
        placeholder.attr["dtype"].type = dtype
        placeholder.attr["shape"].shape.unknown_rank = True
        return placeholder

    def _needs(self, node: Node) -> list[Node]:
        return [item.node for item in node.sources if not self._is_cut(item)] + _pivots(node)

    def _calls(self, name: str) -> list[str]:
        if name not in self._functions:
            raise CannotRunError(f"it calls the function {name!r}, which the file lacks")
        return [called for node in self._functions[name].node_def for called in _functions_of(node)]

    def _copy_node(self, node: Node) -> None:
        name, definition = self.node_name(node), node.definition
        if node.op == "VarHandleOp":
            self.variables.append(node)
            self._placeholder(f"{name}/value", node.attribute("dtype"))
        if definition.op in ("Variable", "VariableV2"):
            copy = self.graph_def.node.add(name=name, op="Identity", input=[f"{name}/value"])
            copy.attr["T"].type = node.attribute("dtype")
            return
        copy = self.graph_def.node.add()
        copy.CopyFrom(definition)
        _check_and_clear(copy)
        copy.name = name
        copy.input[:] = [self._reference(source) for source in node.sources]
        copy.input.extend(f"^{self.node_name(pivot)}" for pivot in _pivots(node))
        if node.op == "VarHandleOp":
            copy.attr["shared_name"].s = name.encode()
            inputs = [name, f"{name}/value"]
            assign = self.graph_def.node.add(
                name=f"{name}/assign", op="AssignVariableOp", input=inputs
            )
            assign.attr["dtype"].type = node.attribute("dtype")
        elif node.op == "Placeholder":
            self.placeholders.append(node)
        elif (dropped := self._dropouts.get(node)) and dropped.scaled:
            _bypass(self.graph_def.node, copy, self._reference(dropped.scaled.node.sources[0]), "")

    def _copy_function(self, name: str) -> None:
        function = self.graph_def.library.function.add()
        function.CopyFrom(self._functions[name])
        function.ClearField("attr")
        dropouts = {n.definition.name: item for n, item in self._dropouts.items() if n.body == name}
        for definition in list(function.node_def):
            _check_and_clear(definition)
            if (dropped := dropouts.get(definition.name)) and dropped.scaled:
                _bypass(
                    function.node_def, definition, dropped.scaled.node.definition.input[0], ":y:0"
                )


def dropout_controls(dropouts: Mapping[Tensor, Dropped]) -> set[Node]:
    """What sets the rates of dropout or switches it on. Its values do not matter once it is off."""
    sources = {item.source.node for item in dropouts.values()}

    def back(node: Node) -> list[Node]:
        inputs = () if node.op in SHAPE_OPS else node.inputs
        return [item.node for item in inputs if item.node not in sources]

    return reachable((tensor.node for tensor in dropouts), back)


def _in_file(tensor: Tensor) -> Tensor:
    tensor = tensor.node.stands_for or tensor
    if tensor.node.body or tensor.node.context or tensor.node.definition is None:
        raise CannotRunError(f"{tensor.node.name} lies inside another loop or a branch")
    return tensor


def _pivots(node: Node) -> list[Node]:
    """The control inputs that tie a node to a v1 loop or branch. Others order side effects."""
    return [control for control in node.controls if control.context]


def _functions_of(definition: Any) -> list[str]:
    values = [value for key, value in definition.attr.items() if not key.startswith("_")]
    names = [item.name for value in values for item in (value.func, *value.list.func)]
    return [name for name in names if name]


def _check_and_clear(definition: Any) -> None:
    if definition.op not in ALLOWED_OPS:
        raise CannotRunError(
            f"it needs the operation {definition.op!r} ({definition.name!r}), which is not among "
            "those known to have no side effects"
        )
    definition.device = ""
    # A call's configuration can name files and devices.
    private = ("config", "config_proto", "executor_type") if definition.op in CALLS else ()
    for key in [key for key in definition.attr if key.startswith("_") or key in private]:
        del definition.attr[key]


def _bypass(nodes: Any, dropout: Any, source: str, output: str) -> None:
    """Makes the last operation of a dropout give `source`, under the same name of its output."""
    if dropout.op == "Mul":
        ones = nodes.add(name=f"{dropout.name}/kept", op="OnesLike", input=[source])
        ones.attr["T"].type = dropout.attr["T"].type
        dropout.input[:2] = [source, ones.name + output]
    else:
        dropout.input[1:3] = [source, source]


def _dtype(tensor: Tensor) -> int:
    node, dtypes = tensor.node, []
    if (operation := operation_definition(node.definition)) is None:
        raise CannotRunError(f"this TensorFlow does not have its operation {node.definition.op!r}")
    defaults = {attribute.name: attribute.default_value.type for attribute in operation.attr}
    for argument in operation.output_arg:
        if argument.type_list_attr:
            dtypes += node.attribute(argument.type_list_attr).type
        else:
            dtype = argument.type or node.attribute(
                argument.type_attr, defaults[argument.type_attr]
            )
            dtypes += [dtype] * min(node.attribute(argument.number_attr, 1), tensor.port + 1)
    return dtypes[tensor.port]
