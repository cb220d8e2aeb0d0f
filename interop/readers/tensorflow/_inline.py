"""Turns a `GraphDef`, with its functions and either kind of control flow, into a `Dataflow`."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interop._extras import require
from interop._limits import check_graph
from interop.readers.tensorflow._dataflow import Dataflow, Node, Tensor

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ENTERS = ("Enter", "RefEnter")
_SWITCHES = ("Switch", "RefSwitch")
_PORTS = ((0,), (1,))
_NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")
_IDENTITIES = (
    *("Identity", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient"),
    *("ReadVariableOp", "EnsureShape", "CheckNumerics", *_ENTERS, *_NEXT_ITERATIONS),
)


def dataflow(graph_def: Any) -> Dataflow:
    inliner = _Inliner(graph_def)
    inliner.add_nodes(_Scope({node.name: node for node in graph_def.node}))
    return Dataflow([*inliner.nodes, *_pruned_exits(inliner.nodes)])


def _pruned_exits(nodes: list[Node]) -> Iterator[Node]:
    """An `Exit` for each variable of a v1 loop whose own was pruned because nothing read it."""
    kept = {node.inputs[0] for node in nodes if node.op == "Exit"}
    for node in nodes:
        if node.op == "Switch" and node.inputs[1].op == "LoopCond" and node.inputs[0] not in kept:
            definition = type(node.definition)(op="Exit", attr={"T": node.definition.attr["T"]})
            inputs, sources, context = node.inputs[:1], [Tensor(node)], node.context[:-1]
            name = f"{node.name}/Exit"
            yield Node(name, "Exit", inputs, node.position, definition, sources, context=context)


def operation_definition(definition: Any) -> Any:
    """The `OpDef` of a node; None if this TensorFlow does not have the operation."""
    registry = require("tensorflow.python.framework.op_def_registry", "Reading a graph")
    return registry.get(definition.op)


@dataclass
class _Scope:
    """The graph itself, or one call of a function."""

    definitions: Mapping[str, Any]
    prefix: str = ""
    position: tuple[int, ...] = ()
    body: str | None = None
    values: dict[str, Node | list[Tensor]] = field(default_factory=dict)

    def tensor(self, reference: str) -> Tensor:
        """`node` or `node:1` in a graph; `argument` or `node:output:1` in a function."""
        name, *rest = reference.split(":")
        port = int(rest[-1]) if rest else 0
        if len(rest) == 2:
            definition = self.definitions[name]
            for argument in getattr(operation_definition(definition), "output_arg", ()):
                if argument.name == rest[0]:
                    break
                port += definition.attr[argument.number_attr].i if argument.number_attr else 1
        value = self.values[name]
        return Tensor(value, port) if isinstance(value, Node) else value[port]

    def origin(self, reference: str) -> str:
        """The node or argument whose value `reference` hands on unchanged."""
        name = _node_name(reference)
        for _ in self.definitions:
            definition = self.definitions.get(name)
            if definition is None or definition.op not in ("Identity", *_NEXT_ITERATIONS, "Switch"):
                break
            name = _node_name(definition.input[0])
        return name

    def back_edge(self, definition: Any) -> str | None:
        """Of the `Merge` of a v1 loop: the input that the previous iteration gives."""
        if definition.op not in ("Merge", "RefMerge"):
            return None
        inputs = (name for name in definition.input if name[:1] != "^")
        edges = (n for n in inputs if self.definitions[_node_name(n)].op in _NEXT_ITERATIONS)
        return next(edges, None)


def _node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


class _Inliner:
    def __init__(self, graph_def: Any) -> None:
        self.nodes: list[Node] = []
        self._functions = {item.signature.name: item for item in graph_def.library.function}
        self._visited = 0

    def add_nodes(self, scope: _Scope) -> None:
        self._visited += len(scope.definitions) + 1
        check_graph("The graph", self._visited, len(scope.position))
        definitions = scope.definitions
        edges = {name: scope.back_edge(item) for name, item in definitions.items()}
        needs = {
            name: [_node_name(source) for source in item.input if source != edges[name]]
            for name, item in definitions.items()
        }
        places = {name: at for at, name in enumerate(definitions)}
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name in definitions:
                self._add(scope, definitions[name], (*scope.position, places[name]), edges[name])
        for name, edge in edges.items():
            if edge is not None:
                merge = scope.tensor(name).node
                merge.sources.append(scope.tensor(edge))
                merge.next = merge.sources[-1].canonical()

    def _add(
        self, scope: _Scope, definition: Any, position: tuple[int, ...], back_edge: str | None
    ) -> None:
        names = [name for name in definition.input if name != back_edge]
        sources = [scope.tensor(name) for name in names if name[:1] != "^"]
        waits = [scope.values[name[1:]] for name in names if name[:1] == "^"]
        node = Node(
            scope.prefix + definition.name,
            definition.op,
            [source.canonical() for source in sources],
            position,
            definition,
            sources,
            controls=[wait for wait in waits if isinstance(wait, Node)],
            body=scope.body,
        )
        if node.op in CALLS or node.op in self._functions:
            function = node.attribute("f").name if node.op in CALLS else node.op
            scope.values[definition.name] = self._call(node, function, sources, inline=True)
            return
        scope.values[definition.name] = node
        contexts = [_context(source) for source in sources] + [w.context for w in node.controls]
        node.context = max(contexts, key=len, default=())
        if back_edge is not None and scope.origin(back_edge) == definition.name:
            node.aliases = node.inputs[:1]
        elif back_edge is not None:
            node.op, node.loop = "LoopVar", scope.prefix + node.context[-1]
        elif node.op in ("While", "StatelessWhile"):
            self._while(node)
        elif node.op in ("If", "StatelessIf"):
            self._if(node)
        else:
            _interpret(node)
        self._keep(node)

    def _keep(self, node: Node) -> Tensor:
        node.loops = frozenset().union(*(tensor.node.loops for tensor in node.inputs))
        if node.loop is not None:
            node.loops |= {node.loop}
        elif node.op == "Exit":
            node.loops -= {node.inputs[0].node.loop}
        self.nodes.append(node)
        return Tensor(node)

    def _call(
        self, caller: Node, name: str, arguments: Sequence[Tensor], *, inline: bool = False
    ) -> list[Tensor]:
        function = self._functions[name]
        scope = _Scope(
            {node.name: node for node in function.node_def},
            prefix=f"{caller.name}/" if inline else f"{caller.name}/{name}/",
            position=caller.position,
            body=name if caller.body or not inline else None,
        )
        for argument, tensor in zip(function.signature.input_arg, arguments, strict=True):
            scope.values[argument.name] = [tensor]
        self.add_nodes(scope)
        return [scope.tensor(function.ret[item.name]) for item in function.signature.output_arg]

    def _part(self, owner: Node, op: str, port: int, inputs: list[Tensor], **more: Any) -> Tensor:
        name = f"{owner.name}/{op}_{port}"
        return self._keep(Node(name, op, inputs, owner.position, body=owner.body, **more))

    def _while(self, node: Node) -> None:
        function = self._functions[node.attribute("body").name]
        body = _Scope({item.name: item for item in function.node_def})
        signature = function.signature
        arguments = list(node.inputs)
        changing = []
        for port, output in enumerate(signature.output_arg):
            if body.origin(function.ret[output.name]) != signature.input_arg[port].name:
                arguments[port] = self._part(
                    node, "LoopVar", port, [arguments[port]], loop=node.name
                )
                changing.append(port)
        results = self._call(node, signature.name, arguments)
        node.aliases = list(arguments)
        for port in changing:
            arguments[port].node.next = results[port].canonical()
            node.aliases[port] = self._part(
                node, "Exit", port, [arguments[port]], stands_for=Tensor(node, port)
            )

    def _if(self, node: Node) -> None:
        predicate, *arguments = node.inputs
        branches = [
            self._call(node, node.attribute(branch).name, arguments)
            for branch in ("then_branch", "else_branch")
        ]
        for port, pair in enumerate(zip(*branches, strict=True)):
            inputs = [predicate, *(tensor.canonical() for tensor in pair)]
            node.aliases.append(
                self._part(node, "Cond", port, inputs, stands_for=Tensor(node, port))
            )


def _interpret(node: Node) -> None:
    """Looks through what only hands a value on, and reads v1 frames and branches."""
    same_type = node.op == "Cast" and node.attribute("SrcT") == node.attribute("DstT")
    if node.op in _IDENTITIES or node.op in _SWITCHES or same_type:
        node.aliases = [node.inputs[0]] * 2
    elif node.op == "IdentityN":
        node.aliases = node.inputs
    if node.op in _ENTERS:
        node.context += (node.attribute("frame_name").decode(),)
    elif node.op in ("Exit", "RefExit"):
        node.op, node.context = "Exit", node.context[:-1]
    elif node.op == "Merge" and len(node.sources) == 2:
        contexts = [_context(source) for source in node.sources]
        node.context = min(contexts, key=len)[:-1]
        branches = [context[-1] for context in contexts if context and context[-1][1:] in _PORTS]
        if len(branches) == 2 and branches[0] == (branches[1][0], 1 - branches[1][1]):
            node.op = "Cond"
            node.inputs = [branches[0][0], *(node.inputs if branches[0][1] else node.inputs[::-1])]


def _context(source: Tensor) -> tuple[Any, ...]:
    """A frame is its name; a branch is its predicate and the `Switch` port that leads to it."""
    node = source.node
    if node.op in _SWITCHES and node.inputs[1].op != "LoopCond":
        return (*node.context, (node.inputs[1], source.port))
    return node.context
