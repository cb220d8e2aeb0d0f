"""A TensorFlow graph in one form, whichever control flow wrote it.

Calls are inlined, operations that only hand a value on are looked through, and three operations
stand for control flow: `LoopVar(initial)` with its `next` value, `Exit(variable)`, and
`Cond(predicate, if_true, if_false)`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from interop.readers._reachable import reachable

# Their results depend on the shape of their input and not on its values.
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})

_SAME_OPERATION = {
    "AddV2": "Add",
    "BiasAdd": "Add",
    "BiasAddV1": "Add",
    "Div": "RealDiv",
    "Inv": "Reciprocal",
    "SelectV2": "Select",
    "Variable": "VarHandleOp",
    "VariableV2": "VarHandleOp",
    "StatelessRandomUniformV2": "RandomUniform",
}


class Tensor(NamedTuple):
    node: Node
    port: int = 0

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def inputs(self) -> list[Tensor]:
        return self.node.inputs

    def canonical(self) -> Tensor:
        """The tensor that first had this value."""
        aliases = self.node.aliases
        return aliases[self.port] if self.port < len(aliases) else self


@dataclass(eq=False, repr=False)
class Node:
    """One operation.

    Attributes:
        name: Unique in the graph; within a function it starts with the caller's name.
        op: With one name for operations that mean the same.
        inputs: Canonical tensors.
        position: Sorts nodes as they stand in the file.
        definition: The file's `NodeDef`; None for what stands for a part of `While` or `If`.
        sources: The tensors that `definition` names as inputs.
        controls: The nodes that it names as control inputs.
        aliases: The canonical tensor of each output, if the node only hands values on.
        body: The function that holds `definition`, where that is part of a loop or a branch.
        context: The frames and branches of v1 control flow that the node is in.
        loops: The loops over whose iterations the value changes.
        loop: Of a `LoopVar`: its loop.
        next: Of a `LoopVar`: its value in the following iteration.
        stands_for: Of a node without `definition`: the output of the `While` or `If`.
    """

    name: str
    op: str
    inputs: list[Tensor]
    position: tuple[int, ...]
    definition: Any = None
    sources: list[Tensor] = field(default_factory=list)
    controls: list[Node] = field(default_factory=list)
    aliases: list[Tensor] = field(default_factory=list)
    body: str | None = None
    context: tuple[Any, ...] = ()
    loops: frozenset[str] = frozenset()
    loop: str | None = None
    next: Tensor | None = None
    stands_for: Tensor | None = None

    def __post_init__(self) -> None:
        self.op = _SAME_OPERATION.get(self.op, self.op)
        if self.op == "AddN" and len(self.inputs) == 2:
            self.op = "Add"

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"

    @property
    def in_gradient(self) -> bool:
        """Only its name tells a gradient's operation from the model's own."""
        return bool(re.search(r"(^|/)gradient(s|_tape)(_\d+)?/", self.name))

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value. Files may leave out one that has its default."""
        if self.definition is None or name not in self.definition.attr:
            return default
        value = self.definition.attr[name]
        kind = value.WhichOneof("value")
        return getattr(value, kind) if kind else default


class Dataflow:
    """The nodes that compute something, each after its inputs, and who reads each tensor."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.all_nodes = list(nodes)
        self.nodes = [node for node in self.all_nodes if not node.aliases]
        self._consumers: dict[Tensor, list[Node]] = defaultdict(list)
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                self._consumers[tensor].append(node)
                self._readers[tensor.node].append(node)

    def consumers(self, tensor: Tensor, *ops: str) -> list[Tensor]:
        """The first output of each node that reads `tensor`; given `ops`, only of those."""
        nodes = self._consumers.get(tensor, ())
        return [Tensor(node) for node in nodes if not ops or node.op in ops]

    def descendants(self, nodes: Iterable[Node]) -> set[Node]:
        """`nodes` and all that depends on their values without going round a loop."""
        return reachable(
            nodes,
            lambda node: (new for new in self._readers.get(node, ()) if new.op not in SHAPE_OPS),
        )


def operand_orders(tensor: Tensor, op: str) -> list[tuple[Tensor, Tensor]]:
    """Both orders of the operands of a commutative `op`; none if `tensor` is something else."""
    if tensor.op != op or len(tensor.inputs) != 2:
        return []
    first, second = tensor.inputs
    return [(first, second), (second, first)]
