"""Builds a graph from the calls of recipes and of layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from interop._description import Layer
from interop._graph import Graph, Input, Node, Operation, Ref, function_options
from interop._parts import sequence_count, state_count
from interop._ports import Port


class Recorder:
    """An `Op` that appends graph nodes."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._inputs = tuple(Input(port.name, port.shape, port.dtype) for port in ports)
        self._nodes: list[Node] = []
        self._made: dict[str, Ref] = {}
        self._layers: dict[tuple[str, Layer], Operation] = {}

    def __call__(self, function: str, *operands: Any, **keywords: Any) -> Ref:
        if (key := repr((function, operands, keywords))) in self._made:
            return self._made[key]
        name = f"{function}_{len(self._nodes)}"
        options, inputs = function_options(function, operands, keywords)
        if function == "activation":
            operation = Operation(name=name, kind=function, options=keywords)
        else:
            operation = Operation(name=name, kind="function", options=options)
        self._made[key] = self.add(Node(operation, inputs))
        return self._made[key]

    def graph(self, name: str, outputs: Sequence[Ref]) -> Graph:
        return Graph(
            name=name,
            inputs=self._inputs,
            nodes=tuple(self._nodes),
            outputs=tuple(outputs),
            input_structure=_flat(len(self._inputs)),
            output_structure=_flat(len(outputs)),
        )

    def add(self, node: Node) -> Ref:
        self._nodes.append(node)
        return Ref(len(self._inputs) + len(self._nodes) - 1)

    def run_layer(
        self,
        name: str,
        layer: Layer,
        inputs: Ref,
        mask: Ref | None,
        *,
        states: tuple[Ref, ...] = (),
        return_state: bool = False,
    ) -> list[Ref]:
        """Adds an operation of kind "layer", which does exactly what the jaxrnn layer does.

        It may hold any layer, unlike a "recurrent" operation, but its outputs and its initial
        `states` are ordered in the same way.
        """
        operation = self._layers.setdefault(
            (name, layer), Operation(name=name, kind="layer", layer=layer)
        )
        source = self.add(Node(operation, (inputs,), states, (mask,) if mask else ())).source
        count = sequence_count(layer) + state_count(layer) * return_state
        return [Ref(source, output) for output in range(count)]


def _flat(count: int) -> Any:
    return 0 if count == 1 else list(range(count))
