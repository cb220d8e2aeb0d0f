"""The neutral description of a whole model: operations, and the nodes that call them.

An operation that several nodes call (a shared layer) is one object. Options are JSON values and
state everything that changes the result, so the same options mean the same function whichever
Keras wrote the file. An activation is a name from `jaxrnn.activations`, or the `kind` and
`options` of a relu or elu operation in a dict. Axes count the batch.

| kind | options | weights |
|---|---|---|
| recurrent | return_sequences, return_state, stateful, masked_outputs, unroll | in `layer` |
| layer | | in `layer` |
| model, time_distributed | (time_distributed: inner_mask) | in `inner` |
| embedding | mask_zero | embeddings |
| dense | activation | kernel, bias? |
| conv | strides, dilation_rate, padding, groups, activation | kernel, bias? |
| batch_norm | axis, epsilon, momentum | gamma?, beta?, moving_mean, moving_variance |
| layer_norm | axes, epsilon | gamma?, beta? |
| prelu | | alpha |
| masking | mask_value | |
| activation | activation | |
| relu | max_value, negative_slope, threshold | |
| elu | alpha | |
| softmax | axis, zero_masked | |
| attention | score, causal?, dropout, zero_masked | scale?, concat_score_weight? |
| dropout | rate, noise_shape, spatial, noise (plain, alpha, gaussian, additive) | |
| pool | reduce (max, average), pool_size, strides, padding | |
| global_pool | reduce, rank, keepdims | |
| merge | mode (add, subtract, multiply, average, maximum, minimum), mask_rule | |
| concatenate | axis, mask_rule | |
| dot | axes, normalize | |
| repeat | n | |
| reshape | target_shape (without the batch) | |
| permute | dims (without the batch) | |
| pad, crop | widths: a (before, after) pair for each axis between batch and features | |
| upsample | size | |
| flatten, identity | | |
| function | function (of `FUNCTIONS`, named as in `keras.ops`), operands, keywords | |
| unrunnable | class_name, reason | whatever the file holds |

`masked_outputs` says what a recurrent layer gives at a masked step: "zeros", the "previous" output
(zeros before the first), or the "state" h (early Keras). `mask_rule` says how masks combine: "all"
(before Keras 3.4) or "any", under which multiply, maximum and minimum also leave masked values out.
With `inner_mask`, the mask that the inner operation makes travels on. In `operands`, None stands
for the node's next input and anything else is a constant. A bidirectional layer that has the
further option `flips_input` gets its input and mask reversed in time. A "layer" operation comes
from a user's module and not from Keras: it does exactly what the jaxrnn layer does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from interop._description import Layer

Dialect = Literal["keras1", "keras2", "keras3"]

MASKED_SCORE = -1e9  # What Keras gives a masked position before a softmax.

_ELEMENTWISE = ("negative", "absolute", "exp", "log", "sqrt", "square", "logical_not")
_BINARY = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "matmul"),
    *("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
    *("logical_and", "logical_or"),
)
_ALONG_AXIS = ("expand_dims", "squeeze", "softmax", "argsort", "concatenate", "stack")

# The number of operands of each function, and the keywords that follow them.
FUNCTIONS: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys((*_ELEMENTWISE, "tanh", "sigmoid", "relu"), (1, ())),
    **dict.fromkeys(_BINARY, (2, ())),
    **dict.fromkeys(("sum", "mean", "max", "min", "any", "all"), (1, ("axis", "keepdims"))),
    **dict.fromkeys(_ALONG_AXIS, (1, ("axis",))),
    **dict.fromkeys(("cast", "convert_to_tensor", "zeros_like", "ones_like"), (1, ("dtype",))),
    "cumsum": (1, ("axis", "dtype")),
    "transpose": (1, ("axes",)),
    "reshape": (1, ("newshape",)),
    "broadcast_to": (1, ("shape",)),
    "get_item": (1, ("key",)),
    "take_along_axis": (2, ("axis",)),
    "where": (3, ()),
    # TensorFlow's alone.
    "gather": (2, ("axis", "batch_dims")),
    "where_rows": (3, ()),  # A condition of one axis chooses whole rows.
    "typed_mean": (1, ("axis", "keepdims")),  # Of integers it is an integer.
}


class Ref(NamedTuple):
    """A tensor. `source` counts the graph's inputs first and then its nodes."""

    source: int
    output: int = 0


@dataclass(frozen=True)
class Input:
    """An input of a model. `shape` includes the batch; None stands for a free axis or rank."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str = "float32"


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """One layer of a model, as in the module's table.

    Attributes:
        name: Unique in the whole model, nested ones included.
        layer: Of a recurrent operation: the same object as `Description.layers[name]`. Its outputs
            are the sequence (two for a "pair"), then under `return_state` the states in Keras's
            order: forward before backward, cell by cell, h before c.
        inner: The nested model, or the operation that is applied to each step.
        keeps_mask: Whether a mask on the input reaches the output.
    """

    name: str
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    layer: Layer | None = None
    inner: Graph | Operation | None = None
    keeps_mask: bool = False
    trainable: bool = True


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an operation.

    Attributes:
        initial_state: Of a recurrent operation, in the order of its returned states.
        masks: One for each input, or none. Each takes the place of the mask on that input.
        applies_mask: False where the call ignores the mask on its input, as Keras 3's recurrent
            layers do when they are given an initial state.
        forwards_masks: Whether `masks` travel on, or only the masks on the inputs.
        training: Fixes the mode of this call, whatever the model's.
        causal: Makes this call of an attention operation causal.
    """

    operation: Operation
    inputs: tuple[Ref, ...]
    initial_state: tuple[Ref, ...] = ()
    masks: tuple[Ref | None, ...] = ()
    applies_mask: bool = True
    forwards_masks: bool = True
    training: bool | None = None
    causal: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Graph:
    """A model, with its nodes in an order in which they can run.

    Attributes:
        input_structure: How Keras nests the inputs: lists and dicts of positions, or one position.
        output_structure: The same for the outputs.
        dialect: The Keras that wrote it.
    """

    name: str
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]
    input_structure: Any = 0
    output_structure: Any = 0
    dialect: Dialect = "keras3"

    def operations(self) -> list[Operation]:
        """Each operation once, nested ones included, in the order of first use."""
        found: dict[Operation, None] = {}

        def visit(part: Graph | Operation) -> None:
            for operation in _children(part):
                if operation not in found:
                    found[operation] = None
                    visit(operation)

        visit(self)
        return list(found)

    def unrunnable(self) -> list[Operation]:
        """The operations that keep the whole model from running."""
        return [operation for operation in self.operations() if operation.kind == "unrunnable"]

    def why_it_cannot_run(self) -> str | None:
        """The layer that keeps the model from giving results that can be compared, and why."""
        for operation in self.unrunnable():
            return f"{operation.name!r} ({operation.options['reason']})"
        nested = [one.inner for one in self.operations() if isinstance(one.inner, Graph)]
        for node in (node for part in (self, *nested) for node in part.nodes):
            if node.training:
                return f"{node.operation.name!r} (it is called with training=True, so it is random)"
        return None


def function_options(
    function: str, operands: Sequence[Any], keywords: dict[str, Any]
) -> tuple[dict[str, Any], tuple[Ref, ...]]:
    """The options of a "function" operation, and the inputs of its node."""
    constants = [None if isinstance(operand, Ref) else operand for operand in operands]
    options = {"function": function, "operands": constants, "keywords": keywords}
    return options, tuple(operand for operand in operands if isinstance(operand, Ref))


def _children(part: Graph | Operation) -> Iterator[Operation]:
    if isinstance(part, Graph):
        yield from (node.operation for node in part.nodes)
    elif isinstance(part.inner, Graph):
        yield from _children(part.inner)
    elif part.inner is not None:
        yield part.inner


def python_index(key: Iterable[Any]) -> tuple[Any, ...]:
    """The index that the keyword `key` of "get_item" holds as JSON."""
    return tuple(... if k == "..." else slice(*k) if isinstance(k, list) else k for k in key)
