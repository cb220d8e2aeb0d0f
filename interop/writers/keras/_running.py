"""Runs Keras models on arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from interop._extras import require
from interop._probes import length_mask
from interop.describe import Subject
from interop.model._inputs import nested


def keras_target(
    model: Any, subject: Subject
) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    structure = subject.graph().input_structure

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        options = {}
        if subject.lengths_as_mask:
            *inputs, lengths = inputs
            masks = [
                mask.T if port.time_major else mask
                for port, sequences in zip(subject.ports, inputs, strict=False)
                for mask in [length_mask(lengths, sequences.shape[not port.time_major])]
            ]
            options = (
                {} if all(mask.all() for mask in masks) else {"mask": nested(structure, masks)}
            )
        return call_keras(model, nested(structure, inputs), **options)

    return run


def call_keras(model: Any, inputs: Any, **options: Any) -> list[np.ndarray]:
    """The outputs in inference as a flat list, in either Keras and on any backend."""
    if type(model).__module__.startswith("tf_keras"):
        tf = require("tensorflow", "Running Keras 2")
        tensor, array, on_cpu = tf.convert_to_tensor, np.asarray, tf.device("CPU")
    else:
        keras = require("keras", "Running Keras 3")
        tensor, array = keras.ops.convert_to_tensor, keras.ops.convert_to_numpy
        on_cpu = keras.device("cpu:0")
    with on_cpu:  # A GPU would round the products to fewer bits.
        inputs, options = jax.tree.map(tensor, (inputs, options))
        return [array(leaf) for leaf in jax.tree.leaves(model(inputs, training=False, **options))]
