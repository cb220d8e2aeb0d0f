"""Questions about described layers that several parts of the package ask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from interop._description import (
    AnyCell,
    Bidirectional,
    Cell,
    Dropout,
    Layer,
    MultiCell,
    Recurrent,
    Residual,
    Stack,
)
from interop._gates import gate_count

T = TypeVar("T")


def walk(part: Layer | AnyCell) -> Iterator[Layer | AnyCell]:
    """`part` and all that is inside it, in the order of the carry."""
    yield part
    inner: Sequence[Layer | AnyCell] = ()
    match part:
        case Stack():
            inner = part.layers
        case Bidirectional():
            inner = part.forward, part.backward
        case MultiCell():
            inner = part.cells
        case Recurrent() | Residual() | Dropout():
            inner = (part.cell,)
    for child in inner:
        yield from walk(child)


def cells_of(part: Layer | AnyCell) -> list[Cell]:
    return [inner for inner in walk(part) if isinstance(inner, Cell)]


def levels_of(layer: Layer) -> list[Recurrent | Bidirectional]:
    """The layers that run one after another, however their stacks are nested."""
    return [inner for inner in walk(layer) if isinstance(inner, Recurrent | Bidirectional)]


def without_dropout(cell: AnyCell) -> AnyCell:
    return without_dropout(cell.cell) if isinstance(cell, Dropout) else cell


def is_time_major(layer: Layer) -> bool:
    return levels_of(layer)[0].time_major


def in_features(part: Layer | AnyCell) -> int:
    return len(cells_of(part)[0].kernel)


def hidden_features(cell: Cell) -> int:
    return cell.kernel.shape[1] // gate_count(cell.kind)


def arrays_of(cell: Cell) -> list[np.ndarray]:
    return [value for value in vars(cell).values() if isinstance(value, np.ndarray)]


def state_widths(part: Layer | AnyCell) -> list[int]:
    """Of each leaf of the carry."""
    widths = []
    for cell in cells_of(part):
        widths += [hidden_features(cell)] * (cell.kind == "lstm") + [len(cell.recurrent_kernel)]
    return widths


def state_count(part: Layer | AnyCell) -> int:
    return len(state_widths(part))


def swap_states(part: Layer | AnyCell, leaves: Sequence[T]) -> list[T]:
    """The leaves of a carry with each LSTM's `c` and `h` exchanged: Keras's order, or back."""
    swapped: list[T] = []
    for cell in cells_of(part):
        swapped += reversed(leaves[len(swapped) : len(swapped) + state_count(cell)])
    return swapped


def unusual_features(cell: Cell) -> list[str]:
    """The names of those features of TensorFlow 1's `LSTMCell` that `cell` uses."""
    features = {
        "peepholes": cell.peepholes,
        "a projection": cell.projection_kernel,
        "cell_clip": cell.cell_clip,
        "projection_clip": cell.projection_clip,
    }
    return [name for name, value in features.items() if value is not None]


def sequence_count(layer: Layer) -> int:
    last = levels_of(layer)[-1]
    return 2 if isinstance(last, Bidirectional) and last.merge == "pair" else 1
