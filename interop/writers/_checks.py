"""Runs what was written in its own framework, and compares it with the module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from interop._description import Layer
from interop._errors import UnsupportedError
from interop._ports import BATCH, LENGTHS, layer_port
from interop._probes import difference, draw, length_mask
from interop._tolerance import TOLERANCE
from interop.describe import Subject
from interop.model._build import build_layer


def check_whole(
    subject: Subject, target: Callable[[Sequence[np.ndarray]], list[np.ndarray]], name: str
) -> float:
    """The largest difference on a padded batch, and on a whole one of another size."""
    rng, largest = np.random.default_rng(0), 0.0
    sizes = [(BATCH, subject.steps, True), (BATCH - 1, subject.steps + 2, False)]
    for batch, steps, padded in sizes[: 1 if subject.has_option("stateful") else 2]:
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
    ports = [layer_port(key, layer) for key, layer in layers.items()]
    *inputs, lengths = draw([*ports, LENGTHS], np.random.default_rng(0))
    with jax.default_matmul_precision("highest"):
        expected = [
            build_layer(layer)(sequences, seq_lengths=lengths)
            for layer, sequences in zip(layers.values(), inputs, strict=True)
        ]
    return _accepted(difference(target(inputs, lengths), expected), name)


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
