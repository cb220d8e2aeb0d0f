"""Recurrent layers in Keras: those that came from Keras, and any of jaxrnn's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import jax

from interop._description import (
    AnyCell,
    Bidirectional,
    Cell,
    Merge,
    MultiCell,
    Recurrent,
    Residual,
)
from interop._graph import Operation
from interop._keras_words import FLAGS, MERGE_MODES
from interop._parts import cells_of, is_time_major, levels_of, state_count, without_dropout
from interop.describe import _recipes as recipes
from interop.writers.keras._cells import keras_cell
from interop.writers.keras._masks import Mask, Value, after_sequence_layer, call_with_mask
from interop.writers.keras._target import Keras


class RecurrentCalls:
    """Calls of one operation. Each part becomes one Keras layer, which later calls share."""

    def __init__(self, keras: Keras, operation: Operation, *, return_state: bool) -> None:
        assert operation.layer is not None
        self._keras, self._name, self._layer = keras, operation.name, operation.layer
        self._as_keras = operation.kind == "recurrent"
        as_jaxrnn = {"return_sequences": True, "return_state": return_state}
        self._options = operation.options if self._as_keras else as_jaxrnn
        self._flags = {flag: self._options.get(flag, False) for flag in FLAGS}
        self._flags["trainable"] = operation.trainable
        self._zeros = self._options.get("masked_outputs", "zeros") == "zeros"
        self._made: list[Any] = []
        self._used = 0
        self._given: Iterator[Any] = iter(())
        self._finals: list[Any] = []

    def __call__(self, value: Value, states: list[Any]) -> tuple[list[Value], list[Any]]:
        """The sequences or last outputs, and the final states."""
        self._used, self._given, self._finals = 0, iter(states), []
        shows_state = self._options.get("masked_outputs") == "state"
        if states and value.mask and shows_state and self._flags["return_sequences"]:
            self._keras.refuse(
                f"how early Keras filled the masked steps of {self._name!r} from its initial state"
            )
        swap = is_time_major(self._layer)
        outputs = [self._swap_axes(value) if swap else value]
        if self._options.get("flips_input"):
            mask = outputs[0].mask
            flipped = mask and Mask(lambda: self._flip(mask.tensor))
            outputs = [Value(self._flip(outputs[0].tensor), flipped)]
        for level in levels_of(self._layer):
            outputs = self._level(level, outputs[0])
        if swap and self._flags["return_sequences"]:
            outputs = [self._swap_axes(output) for output in outputs]
        return outputs, self._finals

    def _level(self, level: Recurrent | Bidirectional, value: Value) -> list[Value]:
        if isinstance(level, Bidirectional):
            sides = level.forward, level.backward
            # Keras's wrapper zeroes masked steps, and gives each side half of the states.
            usual = self._zeros or value.mask is None or not self._flags["return_sequences"]
            plain = self._as_keras or all(type(without_dropout(side)) is Cell for side in sides)
            if usual and plain and state_count(sides[0]) == state_count(sides[1]):
                return self._native(value, *sides, merge=level.merge)
            both = [
                self._aligned(side, value, reverse=bool(index)) for index, side in enumerate(sides)
            ]
            return [Value(tensor, value.mask) for tensor in self._merge(level.merge, both)]
        cell, reverse = level.cell, level.reverse
        in_keras_order = reverse and not level.keep_order
        if self._as_keras:
            return self._native(value, cell, reverse=reverse)
        if in_keras_order and value.mask is None and type(without_dropout(cell)) is Cell:
            return self._native(value, cell, reverse=True)
        aligned = self._aligned(cell, value, reverse)
        return [self._last_step_first(aligned) if in_keras_order else aligned]

    def _aligned(self, wrapped: AnyCell, value: Value, reverse: bool) -> Value:
        """One direction, with each output at the position of its input."""
        op, cell = self._keras.op, without_dropout(wrapped)
        if isinstance(cell, MultiCell) and not self._as_keras:
            for inner in cell.cells:
                value = self._aligned(inner, value, reverse)
            return value
        if isinstance(cell, Residual):
            inputs, outputs = value.tensor, self._aligned(cell.cell, value, reverse).tensor
            if value.mask is not None:
                inputs = recipes.fill_masked(op, inputs, value.mask.tensor)
            return Value(op("add", inputs, outputs), value.mask)
        (output,) = self._native(value, wrapped, reverse=reverse)
        flips = reverse and self._flags["return_sequences"]
        return Value(self._flip(output.tensor), value.mask) if flips else output

    def _native(
        self, value: Value, *sides: AnyCell, reverse: bool = False, merge: Merge = "concat"
    ) -> list[Value]:
        keras = self._keras
        if self._used == len(self._made):
            self._made.append(self._new_layer(sides, reverse, merge))
        layer, self._used = self._made[self._used], self._used + 1
        states = [state for side in sides for state in take_states(side, self._given)]
        arguments = {"initial_state": states} if states else {}
        # Keras 3 overlooks an attached mask when a layer is given states too.
        called = call_with_mask(keras, layer, value, explicit=bool(states), **arguments)
        results, count = jax.tree.leaves(called), 2 if merge == "pair" else 1
        self._finals += results[count:]
        if not self._flags["return_sequences"]:
            return [Value(tensor) for tensor in results[:count]]
        attached = after_sequence_layer(keras, value)
        return [Value(tensor, value.mask, attached) for tensor in results[:count]]

    def _new_layer(self, sides: tuple[AnyCell, ...], reverse: bool, merge: Merge) -> Any:
        keras = self._keras
        if len(sides) == 1:
            layer, weights = self._one_way(sides[0], self._name, reverse)
            keras.assign(lambda: layer.cell, weights)
            return layer
        forward, forward_weights = self._one_way(sides[0], f"{self._name}_rnn", False)
        backward, backward_weights = self._one_way(sides[1], f"{self._name}_reverse", True)
        alike = _function_of(forward.get_config()) == _function_of(backward.get_config())
        wrapper = keras.layer(
            "Bidirectional",
            forward,
            name=self._name,
            backward_layer=None if alike else backward,
            merge_mode=MERGE_MODES[merge],
            trainable=self._flags["trainable"],
        )
        keras.assign(lambda: wrapper.forward_layer.cell, forward_weights)
        keras.assign(lambda: wrapper.backward_layer.cell, backward_weights)
        return wrapper

    def _one_way(self, side: AnyCell, name: str, reverse: bool) -> tuple[Any, list[Any]]:
        keras, stack = self._keras, without_dropout(side)
        flags = self._flags | {"go_backwards": reverse, "zero_output_for_mask": self._zeros}
        if not isinstance(stack, MultiCell):
            cell = keras_cell(keras, side)
            return keras.layer(cell.class_name, name=name, **cell.options, **flags), cell.weights
        cells = [keras_cell(keras, inner) for inner in stack.cells]
        made = [keras.layer(f"{cell.class_name}Cell", **cell.options) for cell in cells]
        weights = [array for cell in cells for array in cell.weights]
        return keras.layer("RNN", made, name=name, **flags), weights

    def _merge(self, merge: Merge, both: list[Value]) -> list[Any]:
        op, tensors = self._keras.op, [side.tensor for side in both]
        if merge == "pair":
            return tensors
        if merge == "concat":
            return [op("concatenate", *tensors, axis=-1)]
        merged = op("multiply" if merge == "mul" else "add", *tensors)
        return [op("multiply", merged, 0.5) if merge == "average" else merged]

    def _flip(self, sequences: Any) -> Any:
        return self._keras.op("get_item", sequences, key=[recipes.ALL, [None, None, -1]])

    def _last_step_first(self, value: Value) -> Value:
        """jaxrnn's order for a reversed run. Keras's would put the padding first."""
        op, mask = self._keras.op, value.mask
        if mask is None:
            return Value(self._flip(value.tensor))
        positions = recipes.positions(op, mask.tensor)
        order = op(
            "argsort", op("where", mask.tensor, op("negative", positions), positions), axis=1
        )
        moved = op("take_along_axis", value.tensor, op("expand_dims", order, axis=-1), axis=1)
        return Value(moved, Mask(lambda: op("take_along_axis", mask.tensor, order, axis=1)))

    def _swap_axes(self, value: Value) -> Value:
        op, mask = self._keras.op, value.mask
        swapped = mask and Mask(lambda: op("transpose", mask.tensor, axes=[1, 0]))
        return Value(op("transpose", value.tensor, axes=[1, 0, 2]), swapped)


def take_states(side: AnyCell, states: Iterator[Any]) -> list[Any]:
    """The next states for one direction, nested as Keras wants them."""
    groups = [list(islice(states, state_count(cell))) for cell in cells_of(side)]
    if not isinstance(without_dropout(side), MultiCell) or not groups[0]:
        return groups[0]
    return [group if len(group) > 1 else group[0] for group in groups]


def _function_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ("name", "go_backwards")}
