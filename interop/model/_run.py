"""Runs a graph node by node, with masks travelling beside the tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import jax

from interop._graph import Graph, Node, Operation, Ref
from interop.model._call import Call, Value
from interop.model._operations import OPERATIONS
from interop.model._recurrent import carry_of_states, run_recurrent


class Run:
    """One call of a model.

    Attributes:
        carries: The latest carry of each recurrent layer that has run.
    """

    def __init__(
        self,
        modules: Mapping[str, Any],
        initial_carries: Mapping[str, Any],
        *,
        training: bool,
        key: jax.Array | None,
    ) -> None:
        self.carries: dict[str, Any] = {}
        self._modules, self._initial_carries = modules, initial_carries
        self._training, self._key, self._draws = training, key, count()

    def graph(self, graph: Graph, inputs: Sequence[Value], pinned: bool | None) -> list[Value]:
        """`pinned` is the mode that an enclosing call has fixed."""
        results = [[value] for value in inputs]

        def fetch(ref: Ref) -> Value:
            return results[ref.source][ref.output]

        for node in graph.nodes:
            arrived = [fetch(ref) for ref in node.inputs]
            masks = [None if ref is None else fetch(ref).array.astype(bool) for ref in node.masks]
            states = [fetch(ref).array for ref in node.initial_state]
            mode = pinned if node.training is None else node.training
            results.append(self._node(node, arrived, masks, states, mode))
        return [fetch(ref) for ref in graph.outputs]

    def _node(
        self,
        node: Node,
        arrived: list[Value],
        masks: list[jax.Array | None],
        states: list[jax.Array],
        pinned: bool | None,
    ) -> list[Value]:
        inputs = arrived
        if masks:
            inputs = [Value(value.array, mask) for value, mask in zip(arrived, masks, strict=True)]
        travelling = (inputs if node.forwards_masks else arrived)[0].mask
        if not masks and not node.applies_mask:
            inputs = [Value(value.array) for value in arrived]
        operation = node.operation
        if node.causal:
            operation = replace(operation, options=operation.options | {"causal": True})
        return self._operation(operation, inputs, travelling, pinned, states)

    def _operation(
        self,
        operation: Operation,
        inputs: list[Value],
        travelling: jax.Array | None,
        pinned: bool | None,
        states: Sequence[jax.Array] = (),
    ) -> list[Value]:
        mask = travelling if operation.keeps_mask else None
        if isinstance(operation.inner, Graph):
            declared = operation.inner.inputs
            conformed = [
                Value(with_rank(value.array, one.shape), value.mask)
                for value, one in zip(inputs, declared, strict=True)
            ]
            return self.graph(operation.inner, conformed, pinned)
        if operation.inner is not None:
            return self._each_step(operation, operation.inner, inputs, mask, pinned)
        call = Call(
            name=operation.name,
            options=operation.options,
            inputs=inputs,
            module=self._modules.get(operation.name),
            trainable=operation.trainable,
            training=self._training if pinned is None else pinned,
            pinned=pinned is not None,
            key=self._next_key,
        )
        if operation.kind == "recurrent":
            return self._recurrent(call, list(states), mask)
        result = OPERATIONS[operation.kind](call)
        if not isinstance(result, Value):
            return [Value(result, mask)]
        makes_mask = operation.kind in ("embedding", "masking")
        return [result if makes_mask or operation.keeps_mask else Value(result.array)]

    def _recurrent(self, call: Call, states: list[Any], mask: jax.Array | None) -> list[Value]:
        start = self._initial_carries.get(call.name)
        if call.options["stateful"]:  # Its second call goes on from its first.
            start = self.carries.get(call.name, start)
        if start is None and states:
            start = carry_of_states(call.module, states, call.name)
        self.carries[call.name], outputs, finals = run_recurrent(call, start)
        return [Value(output, mask) for output in outputs] + [Value(state) for state in finals]

    def _each_step(
        self,
        operation: Operation,
        inner: Operation,
        inputs: list[Value],
        mask: jax.Array | None,
        pinned: bool | None,
    ) -> list[Value]:
        """TimeDistributed: time joins the batch."""
        batch, steps = inputs[0].array.shape[:2]

        def folded(array: jax.Array) -> jax.Array:
            return array.reshape(batch * steps, *array.shape[2:])

        def unfolded(array: jax.Array) -> jax.Array:
            return array.reshape(batch, steps, *array.shape[1:])

        # A mask of whole steps says nothing about the inside of a step.
        flat = [
            Value(folded(array), folded(own) if own is not None and own.ndim > 2 else None)
            for array, own in inputs
        ]
        outputs = []
        for array, own in self._operation(inner, flat, flat[0].mask, pinned):
            if operation.options["inner_mask"] and own is not None:
                outputs.append(Value(unfolded(array), unfolded(own)))
            elif operation.options["inner_mask"] and mask is not None:
                outputs.append(Value(unfolded(array), mask.any(tuple(range(2, mask.ndim)))))
            else:
                outputs.append(Value(unfolded(array), mask))
        return outputs

    def _next_key(self) -> jax.Array | None:
        return None if self._key is None else jax.random.fold_in(self._key, next(self._draws))


def with_rank(array: jax.Array, shape: tuple[int | None, ...] | None) -> jax.Array:
    """Like Keras, adds or removes a last axis of size 1 to reach the rank of `shape`."""
    if shape is not None and array.ndim == len(shape) + 1 and array.shape[-1] == 1:
        return array[..., 0]
    if shape is not None and array.ndim == len(shape) - 1 and shape[-1] == 1:
        return array[..., None]
    return array
