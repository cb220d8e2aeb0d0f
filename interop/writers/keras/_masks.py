"""Makes sure that each Keras layer sees the mask that the description means.

Releases of Keras differ in which layers hand a mask on. Where the target's own rule gives the right
mask, the model relies on it. Elsewhere the mask is computed as a tensor and passed as an argument.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from interop.describe._recipes import first_feature
from interop.writers.keras._target import Keras


class Mask:
    """A mask whose tensor joins the model only if some layer needs it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @cached_property
    def tensor(self) -> Any:
        return self._make()


UNRELIABLE = Mask(lambda: None)  # What some releases attach to a tensor and others do not.


class Value(NamedTuple):
    """A Keras tensor, the mask that it should have, and the one that Keras attaches to it."""

    tensor: Any
    mask: Mask | None = None
    attached: Mask | None = None


def unmasked(keras: Keras, value: Value) -> Any:
    """The tensor with no mask attached."""
    return value.tensor if value.attached is None else keras.op("multiply", value.tensor, 1)


def call_with_mask(
    keras: Keras, layer: Any, value: Value, *, explicit: bool = False, **arguments: Any
) -> Any:
    if value.mask is None:
        return layer(unmasked(keras, value), **arguments)
    if value.mask is value.attached and not explicit:
        return layer(value.tensor, **arguments)
    return layer(value.tensor, mask=value.mask.tensor, **arguments)


def after_sequence_layer(keras: Keras, value: Value) -> Mask | None:
    """What is attached to the sequence from a recurrent or TimeDistributed layer."""
    return value.mask if keras.generation == 2 or value.mask is None else UNRELIABLE


def with_callers_mask(keras: Keras, sequences: Any) -> Value:
    """An input that the caller may give a mask, as in `model(inputs, mask=mask)`."""

    def extract() -> Any:
        # No layer gives a mask as a tensor, so it is read off one that treats masked steps apart.
        if keras.generation == 2:
            options = {"return_sequences": True, "zero_output_for_mask": True, "trainable": False}
            marker = keras.layer("SimpleRNN", 1, name="valid_steps", **options)
            weights = [np.zeros((sequences.shape[-1], 1)), np.zeros((1, 1)), np.ones(1)]
            keras.assign(lambda: marker, weights)
            return keras.op("not_equal", first_feature(keras.op, marker(sequences)), 0.0)
        zeros = keras.layer("ReLU", name="masked_zeros", max_value=0.0)(sequences)
        # Multiply leaves a masked operand out, which gives 1 at masked steps.
        marker = keras.layer("Multiply", name="masked_steps")
        marks = marker([zeros, keras.op("ones_like", sequences)])
        return keras.op("not_equal", first_feature(keras.op, marks), 1.0)

    mask = Mask(extract)
    return Value(sequences, mask, mask)
