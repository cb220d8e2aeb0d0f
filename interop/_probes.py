"""Seeded inputs for comparing two implementations, and the measure of their difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interop._ports import BATCH, STEPS, Port


def draw(
    ports: Sequence[Port],
    rng: np.random.Generator,
    batch: int = BATCH,
    steps: int = STEPS,
    *,
    padded: bool = True,
) -> list[np.ndarray]:
    """One array for each port. If `padded`, all rows but the first are shorter, or have holes."""
    batch = next((p.shape[p.time_major] for p in ports if p.shape[p.time_major]), None) or batch
    sequences = [port.sized(batch, steps) for port in ports if len(port.shape) > 1]
    longest = sequences[0][not ports[0].time_major] if sequences else steps
    arrays = []
    for port in ports:
        shape = port.sized(batch, steps)
        if port.role == "lengths":
            array = ragged_lengths(batch, longest) if padded else np.full(batch, longest)
        elif port.role == "mask" or port.dtype == "bool":
            array = ~_holes(shape) if padded else np.ones(shape)
        elif port.bound is not None or np.dtype(port.dtype).kind in "iu":
            bound = port.bound or 2
            array = rng.integers(int(port.padding == 0 and bound > 1), bound, shape)
        else:
            array = rng.standard_normal(shape)
        if padded and port.padding is not None:
            array[_holes(shape[: None if port.bound else -1])] = port.padding
        arrays.append(array.astype(port.dtype))
    return arrays


def ragged_lengths(batch: int, steps: int) -> np.ndarray:
    """The first row is whole and none is empty."""
    return (steps - (np.arange(batch) * 2) % steps).astype(np.int32)


def length_mask(lengths: np.ndarray, steps: int) -> np.ndarray:
    return np.arange(steps) < lengths[:, None]


def _holes(shape: tuple[int, ...]) -> np.ndarray:
    """Padding at the end of the second row, and at the start and in the middle of the third."""
    holes = np.zeros(shape, bool)
    if len(shape) > 1 and shape[-1] > 3:
        holes[1 % len(holes), ..., -2:] = True
        holes[2 % len(holes), ..., [0, shape[-1] // 2]] = True
    return holes


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest absolute difference, divided by the largest expected value if that is above 1.

    It is infinite for other shapes, for a NaN on one side only, and if nothing is finite.
    """
    if not expected or [np.shape(a) for a in actual] != [np.shape(e) for e in expected]:
        return math.inf
    largest = 0.0
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (np.asarray(array, np.float64) for array in pair)
        finite = np.isfinite(theirs)
        if not finite.any() or not np.array_equal(finite, np.isfinite(ours)):
            return math.inf
        scale = max(1.0, np.abs(theirs[finite]).max())
        largest = max(largest, float(np.abs(ours[finite] - theirs[finite]).max() / scale))
    return largest
