"""Runs what was written in its own framework, and compares it with the module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from interop._description import Layer
from interop._errors import UnsupportedError
from interop._extras import require
from interop._parts import in_features, is_time_major
from interop._probes import (
    BATCH,
    LENGTHS,
    TOLERANCE,
    Port,
    difference,
    draw,
    length_mask,
)
from interop.describe import Subject
from interop.model._build import build_layer

Target = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def check_whole(subject: Subject, target: Target, name: str) -> float:
    """The largest difference on a padded batch, and on a whole one of another size."""
    rng, largest = np.random.default_rng(0), 0.0
    graph = subject.description and subject.description.graph
    stateful = graph and any(one.options.get("stateful") for one in graph.operations())
    sizes = [(BATCH, subject.steps, True), (BATCH - 1, subject.steps + 2, False)]
    for batch, steps, padded in sizes[: 1 if stateful else 2]:
        inputs = draw(subject.ports, rng, batch, steps, padded=padded)
        expected, actual = subject.run(inputs), target(inputs)
        if subject.pads_arbitrarily and LENGTHS in subject.ports:
            valid = length_mask(inputs[subject.ports.index(LENGTHS)], steps)
            valid = valid.T if subject.ports[0].time_major else valid
            expected, actual = (
                [array[valid] if array.shape[:2] == valid.shape else array for array in side]
                for side in (expected, actual)
            )
        largest = max(largest, difference(actual, expected))
    if subject.pads_arbitrarily and LENGTHS in subject.ports:
        return _accepted(largest, name, "whether it reads Flax's outputs past a row's length")
    return _accepted(largest, name)


def check_layers(
    layers: Mapping[str, Layer],
    target: Callable[[list[np.ndarray], np.ndarray], list[np.ndarray]],
    name: str,
) -> float:
    """For a format that holds layers and no model. `target` takes their inputs and the lengths."""
    ports = [
        Port(key, (None, None, in_features(layer)), time_major=is_time_major(layer))
        for key, layer in layers.items()
    ]
    *inputs, lengths = draw([*ports, LENGTHS], np.random.default_rng(0))
    with jax.default_matmul_precision("highest"):
        expected = [
            build_layer(layer)(sequences, seq_lengths=lengths)
            for layer, sequences in zip(layers.values(), inputs, strict=True)
        ]
    return _accepted(difference(target(inputs, lengths), expected), name)


def keras_target(model: Any, subject: Subject) -> Target:
    structure = subject.graph().input_structure

    def nested(arrays: Sequence[np.ndarray]) -> Any:
        fits = len(jax.tree.leaves(structure)) == len(arrays)
        return jax.tree.map(arrays.__getitem__, structure) if fits else list(arrays)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        options = {}
        if subject.lengths_as_mask:
            *inputs, lengths = inputs
            masks = [
                mask.T if port.time_major else mask
                for port, sequences in zip(subject.ports, inputs, strict=False)
                for mask in [length_mask(lengths, sequences.shape[not port.time_major])]
            ]
            options = {} if all(mask.all() for mask in masks) else {"mask": nested(masks)}
        return call_keras(model, nested(inputs), **options)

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


def _accepted(
    largest: float, name: str, cause: str = "the weights for NaN or huge values"
) -> float:
    if not largest <= TOLERANCE:
        found = f"differ by {largest:.1e}" if np.isfinite(largest) else "differ or are not finite"
        raise UnsupportedError(
            f"The outputs of the module and of its export in {name} {found}, so nothing was "
            f"written. Check {cause}, or try a SavedModel."
        )
    return largest
