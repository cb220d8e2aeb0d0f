"""Calls of the Keras layers that take several inputs, whose rules for masks have changed."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from interop._graph import Operation
from interop.describe._recipes import fill_masked, first_feature
from interop.writers.keras._masks import Mask, Value, unmasked
from interop.writers.keras._target import Keras

_RULES = {2: "all", 3: "any"}
_LEAVE_MASKED_VALUES_OUT = ("multiply", "maximum", "minimum")


def merge(keras: Keras, operation: Operation, layer: Any, values: list[Value]) -> Value:
    """Of a "merge" or a "concatenate"."""
    options, masks = operation.options, [value.mask for value in values]
    rule, first = options["mask_rule"], masks[0]
    joins_time = options.get("axis", -1) not in (-1, len(values[0].tensor.shape) - 1)
    same = all(mask is first for mask in masks) and not (joins_time and first)
    mask = first if same else _combined(keras, operation, values, joins_time)
    sensitive = options.get("mode") in _LEAVE_MASKED_VALUES_OUT and any(masks)
    faithful = all(value.mask is value.attached for value in values)
    if sensitive and rule == "any":
        return Value(_leaving_masked_out(keras, options["mode"], values), mask)
    if same and faithful and (rule == _RULES[keras.generation] or not sensitive):
        return Value(layer([value.tensor for value in values]), mask, mask)
    return Value(layer([unmasked(keras, value) for value in values]), mask)


def _combined(
    keras: Keras, operation: Operation, values: list[Value], joins_time: bool
) -> Mask | None:
    op, present = keras.op, [value.mask for value in values if value.mask]
    if joins_time:
        axis = operation.options["axis"] % len(values[0].tensor.shape)
        return Mask(lambda: op("concatenate", *(_valid_steps(keras, v) for v in values), axis=axis))
    needs_all = operation.options["mask_rule"] == "all"
    if not needs_all and len(present) < len(values):
        return None
    join = partial(op, "logical_and" if needs_all else "logical_or")
    return Mask(lambda: reduce(join, [mask.tensor for mask in present]))


def _leaving_masked_out(keras: Keras, mode: str, values: list[Value]) -> Any:
    op = keras.op
    if len({len(value.tensor.shape) for value in values}) > 1:
        keras.refuse(f"a masked {mode} of inputs that differ in rank")

    def otherwise(value: Value, other: Any) -> Any:
        if value.mask is None:
            return value.tensor
        return fill_masked(op, value.tensor, value.mask.tensor, other)

    def either(left: Value, right: Value) -> Mask | None:
        a, b = left.mask, right.mask
        return a and b and Mask(lambda: op("logical_or", a.tensor, b.tensor))

    def product(left: Value, right: Value) -> Value:
        return Value(op(mode, otherwise(left, 1.0), otherwise(right, 1.0)), either(left, right))

    def extreme(left: Value, right: Value) -> Value:
        second = otherwise(right, left.tensor)
        return Value(op(mode, otherwise(left, second), second), either(left, right))

    if mode == "multiply":
        return otherwise(reduce(product, values), 0.0)
    return reduce(extreme, values).tensor


def attend(keras: Keras, layer: Any, values: list[Value], *, causal: bool) -> Value:
    tensors = [unmasked(keras, value) for value in values]
    arguments: dict[str, Any] = {"use_causal_mask": True} if causal else {}
    if any(value.mask for value in values[:2]):
        arguments["mask"] = [_valid_steps(keras, value) for value in values[:2]]
    attended = Value(layer(tensors, **arguments), None, values[0].mask or values[1].mask)
    return Value(unmasked(keras, attended), values[0].mask)


def _valid_steps(keras: Keras, value: Value) -> Any:
    """The mask as a tensor, all True where there is none."""
    if value.mask is not None:
        return value.mask.tensor
    ones = keras.op("ones_like", first_feature(keras.op, value.tensor))
    return keras.op("cast", ones, dtype="bool")
