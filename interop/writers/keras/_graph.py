"""Builds a Functional model from a graph. Nested models are laid out flat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from interop._graph import MASKED_SCORE, Graph, Input, Operation, Ref
from interop._parts import cells_of, sequence_count
from interop._ports import Port
from interop.model._inputs import nested
from interop.writers.keras import _merges as merges
from interop.writers.keras._layers import layers_for
from interop.writers.keras._masks import (
    UNRELIABLE,
    Mask,
    Value,
    after_sequence_layer,
    call_with_mask,
    unmasked,
    with_callers_mask,
)
from interop.writers.keras._recurrent import RecurrentCalls
from interop.writers.keras._target import Keras


def build_model(
    generation: int, graph: Graph, ports: Sequence[Port], *, callers_mask: bool = False
) -> Any:
    """The model in Keras 2 or 3. With `callers_mask`, every layer obeys `model(x, mask=mask)`."""
    arrays = [array for one in graph.operations() for array in one.weights.values()]
    arrays += [
        cell.kernel for one in graph.operations() if one.layer for cell in cells_of(one.layer)
    ]
    wide = any(array.dtype == "float64" for array in arrays)
    keras = Keras(generation, "float64" if wide else "float32")
    inputs = [
        keras.package.Input(
            batch_shape=port.shape,
            dtype=keras.dtype if "float" in port.dtype else port.dtype,
            name=keras.name(port.name),
        )
        for port in ports[: len(graph.inputs)]
    ]
    values = [with_callers_mask(keras, x) if callers_mask else Value(x) for x in inputs]
    outputs = [value.tensor for value in _Builder(keras).graph(graph, values)]
    model = keras.package.Model(
        nested(graph.input_structure, inputs),
        nested(graph.output_structure, outputs),
        name=keras.name(graph.name),
    )
    keras.finish()
    return model


class _Builder:
    def __init__(self, keras: Keras) -> None:
        self._keras = keras
        self._made: dict[Operation, Any] = {}
        self._states_wanted: set[Operation] = set()

    def graph(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        results = [[self._with_rank(*pair)] for pair in zip(inputs, graph.inputs, strict=True)]
        self._states_wanted |= _layers_whose_states_are_used(graph)

        def fetch(ref: Ref) -> Value:
            return results[ref.source][ref.output]

        for node in graph.nodes:
            values = [fetch(ref) for ref in node.inputs]
            travelling = values[0].mask
            if node.masks or not node.applies_mask:
                given = [ref and self._as_mask(fetch(ref)) for ref in node.masks]
                masks = given or [None] * len(values)
                values = [v._replace(mask=m) for v, m in zip(values, masks, strict=True)]
                travelling = masks[0] if given and node.forwards_masks else travelling
            states = [fetch(ref).tensor for ref in node.initial_state]
            results.append(self._call(node.operation, values, travelling, states, node.causal))
        return [fetch(ref) for ref in graph.outputs]

    def _call(
        self,
        operation: Operation,
        values: list[Value],
        travelling: Mask | None,
        states: Sequence[Any] = (),
        causal: bool = False,
    ) -> list[Value]:
        keras, kind = self._keras, operation.kind
        onward = travelling if operation.keeps_mask else None
        if isinstance(operation.inner, Graph):
            return self.graph(operation.inner, values)
        if operation.inner is not None:
            return [self._each_step(operation, operation.inner, values[0], onward)]
        if kind == "function":
            tensors = (value.tensor for value in values)
            operands = [next(tensors) if c is None else c for c in operation.options["operands"]]
            function, keywords = operation.options["function"], operation.options["keywords"]
            return [Value(keras.op(function, *operands, **keywords))]
        if operation.layer is not None:
            if operation not in self._made:
                wanted = operation in self._states_wanted
                self._made[operation] = RecurrentCalls(keras, operation, return_state=wanted)
            outputs, finals = self._made[operation](values[0], list(states))
            return [o._replace(mask=onward) for o in outputs] + [Value(s) for s in finals]
        if operation not in self._made:
            self._made[operation] = layers_for(keras, operation, len(values[0].tensor.shape))
        layers = self._made[operation]
        if kind in ("merge", "concatenate"):
            return [merges.merge(keras, operation, layers[0], values)]
        if kind == "attention":
            causal = causal or operation.options.get("causal", False)
            return [merges.attend(keras, layers[0], values, causal=causal)]
        if kind == "dot":
            return [Value(layers[0]([unmasked(keras, value) for value in values]))]
        return [self._single(operation, layers, values[0], onward)]

    def _single(
        self, operation: Operation, layers: list[Any], value: Value, onward: Mask | None
    ) -> Value:
        keras, op, options = self._keras, self._keras.op, operation.options
        tensor, mask, attached = value
        if operation.kind == "softmax" and mask is not None:
            scores = layers[0](op("where", mask.tensor, tensor, MASKED_SCORE))
            zeroed = op("where", mask.tensor, scores, 0.0) if options["zero_masked"] else scores
            return Value(zeroed, onward)
        averages = options.get("reduce") == "average" and options.get("rank") == 1
        if operation.kind == "softmax" or averages:
            return Value(call_with_mask(keras, layers[0], value), onward)
        for layer in layers:
            tensor = layer(tensor)
            attached = attached if getattr(layer, "supports_masking", False) else None
        if operation.kind in ("embedding", "masking"):
            own = _own_mask(keras, operation, value.tensor)
            return Value(tensor, own, own)
        return Value(tensor, onward, attached)

    def _each_step(
        self,
        operation: Operation,
        inner: Operation,
        value: Value,
        onward: Mask | None,
    ) -> Value:
        keras = self._keras
        if inner.kind in ("dense", "embedding", "activation", "masking", "relu", "elu"):
            # These act on the last axis at any rank, and far faster without the wrapper.
            (output,) = self._call(inner, [value], None)
            has_own = operation.options["inner_mask"] and output.mask
            return output._replace(
                mask=output.mask if has_own else self._of_steps(onward, operation)
            )
        if operation not in self._made:
            step = keras.package.Input(value.tensor.shape[2:], dtype=value.tensor.dtype)
            # Each step's own mask arrives attached to it.
            deep = value.mask if value.mask and len(value.mask.tensor.shape) > 2 else None
            own = deep and Mask(lambda: keras.refuse(f"the masks inside {operation.name!r}"))
            outputs = _Builder(keras)._call(inner, [Value(step, own, own)], own)
            if len(outputs) > 1 or (outputs[0].mask and operation.options["inner_mask"]):
                keras.refuse(f"the several outputs or masks of {operation.name!r}")
            body = keras.package.Model(step, outputs[0].tensor, name=keras.name(inner.name))
            self._made[operation] = keras.layer("TimeDistributed", body, name=operation.name), deep
        layer, deep = self._made[operation]
        given = value if deep else value._replace(mask=None)
        attached = after_sequence_layer(keras, given) and UNRELIABLE
        output = call_with_mask(keras, layer, given)
        return Value(output, self._of_steps(onward, operation), attached)

    def _of_steps(self, mask: Mask | None, operation: Operation) -> Mask | None:
        """What Keras 2's TimeDistributed makes of a mask that has more axes than batch and time."""
        if mask is None or not operation.options["inner_mask"]:
            return mask

        def reduced() -> Any:
            axes = list(range(2, len(mask.tensor.shape)))
            return self._keras.op("any", mask.tensor, axis=axes) if axes else mask.tensor

        return Mask(reduced)

    def _as_mask(self, value: Value) -> Mask:
        is_bool = "bool" in str(value.tensor.dtype)
        return Mask(
            lambda: value.tensor if is_bool else self._keras.op("not_equal", value.tensor, 0)
        )

    def _with_rank(self, value: Value, declared: Input) -> Value:
        """Like Keras, adds or removes a last axis of size 1 for a nested model."""
        extra = len(value.tensor.shape) - len(declared.shape or value.tensor.shape)
        if not extra:
            return value
        function = "squeeze" if extra > 0 else "expand_dims"
        return Value(self._keras.op(function, value.tensor, axis=-1), value.mask)


def _own_mask(keras: Keras, operation: Operation, inputs: Any) -> Mask | None:
    op, options = keras.op, operation.options
    if operation.kind == "masking":
        return Mask(lambda: op("any", op("not_equal", inputs, options["mask_value"]), axis=-1))
    return Mask(lambda: op("not_equal", inputs, 0)) if options["mask_zero"] else None


def _layers_whose_states_are_used(graph: Graph) -> set[Operation]:
    refs = [*graph.outputs, *(r for node in graph.nodes for r in node.inputs + node.initial_state)]
    callers = dict(enumerate((node.operation for node in graph.nodes), len(graph.inputs)))
    return {
        operation
        for ref in refs
        if (operation := callers.get(ref.source)) and operation.layer
        if ref.output >= sequence_count(operation.layer)
    }
