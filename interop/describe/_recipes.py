"""Small computations, written once for NumPy arrays, for graph nodes and for Keras tensors.

Each takes `op`, which applies a function of `keras.ops` by name: `op("sum", x, axis=1)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from interop._description import Bidirectional, Layer
from interop._graph import Node, Operation, Ref
from interop._parts import levels_of, state_count

Op = Callable[..., Any]
ALL = [None, None, None]  # A whole axis, as a slice in the key of "get_item".


class Recorder:
    """An `Op` that appends graph nodes."""

    def __init__(self, input_count: int) -> None:
        self.input_count = input_count
        self.nodes: list[Node] = []
        self._made: dict[str, Ref] = {}
        self._layers: dict[tuple[str, Layer], Operation] = {}

    def __call__(self, function: str, *operands: Any, **keywords: Any) -> Ref:
        if (key := repr((function, operands, keywords))) in self._made:
            return self._made[key]
        name = f"{function}_{len(self.nodes)}"
        if function == "activation":
            operation = Operation(name=name, kind=function, options=keywords)
        else:
            constants = [None if isinstance(value, Ref) else value for value in operands]
            options = {"function": function, "operands": constants, "keywords": keywords}
            operation = Operation(name=name, kind="function", options=options)
        self._made[key] = self.add(Node(operation, tuple(v for v in operands if type(v) is Ref)))
        return self._made[key]

    def add(self, node: Node) -> Ref:
        self.nodes.append(node)
        return Ref(self.input_count + len(self.nodes) - 1)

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


def sequence_count(layer: Layer) -> int:
    last = levels_of(layer)[-1]
    return 2 if isinstance(last, Bidirectional) and last.merge == "pair" else 1


def python_index(key: list[Any]) -> tuple[Any, ...]:
    return tuple(... if k == "..." else slice(*k) if isinstance(k, list) else k for k in key)


def positions(op: Op, steps: Any, axis: int = 1) -> Any:
    """1, 2, 3 and so on along time, in the shape of the two-dimensional `steps`."""
    return op("cumsum", op("cast", op("ones_like", steps), dtype="int32"), axis=axis)


def within_lengths(op: Op, steps: Any, lengths: Any, axis: int = 1) -> Any:
    return op("less_equal", positions(op, steps, axis), op("expand_dims", lengths, axis=axis))


def first_feature(op: Op, sequences: Any) -> Any:
    return op("get_item", sequences, key=["...", 0])


def fill_masked(op: Op, sequences: Any, mask: Any, value: float = 0.0) -> Any:
    return op("where", op("expand_dims", mask, axis=-1), sequences, value)


def approximate_gelu(op: Op, x: Any) -> Any:
    cubic = op("add", x, op("multiply", op("power", x, 3.0), 0.044715))
    tanh = op("tanh", op("multiply", cubic, math.sqrt(2 / math.pi)))
    return op("multiply", x, op("add", op("multiply", tanh, 0.5), 0.5))
