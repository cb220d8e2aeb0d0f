"""Makes recurrent layers from cells that come without an architecture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from interop._description import AnyCell, Bidirectional, Cell, Kind, Layer, MultiCell, Recurrent
from interop._errors import InteropError, UnsupportedError
from interop._gates import kind_with
from interop._hints import Hints
from interop._keras_words import MERGES
from interop._names import unused_keras_name
from interop._source import Description
from interop.readers.keras._cells import fuse_gates, has_cudnn_layout, keras_cell
from interop.readers.keras._config import activation_name
from interop.readers.keras._found import FoundCell
from interop.readers.keras._writer import Writer


def add_found_layers(
    description: Description,
    found: Sequence[FoundCell],
    names: Mapping[str, str],
    writer: Writer | None,
    hints: Hints,
    *,
    ordered: bool = True,
) -> None:
    """Makes layers from the tensors of `description`, which `names` gives by their keys.

    Args:
        ordered: False where the cells of a stack are numbered class by class, which loses the
            order of a mixed one.
    """
    by_layer: dict[str, list[FoundCell]] = defaultdict(list)
    for cell in found:
        if all(key in names for key in cell.keys):
            by_layer[cell.layer].append(cell)
    for name, cells in by_layer.items():
        arrays = [[description.tensors[names[key]] for key in cell.keys] for cell in cells]
        title = unused_keras_name(name, description.layers)
        try:
            layer = _Inference(title, writer, hints).layer(cells, arrays, ordered)
        except UnsupportedError as reason:
            description.refused[title] = str(reason)
            continue
        description.layers[title] = layer
        if description.graph is None:  # Otherwise they are also an unrunnable layer's weights.
            for key in (key for cell in cells for key in cell.keys):
                description.tensors.pop(names[key], None)


class _Inference:
    """One layer, with what its weights leave open asked of the user."""

    def __init__(self, name: str, writer: Writer | None, hints: Hints) -> None:
        self._name, self._writer, self._hints = name, writer, hints

    def layer(self, cells: list[FoundCell], arrays: list[list[np.ndarray]], ordered: bool) -> Layer:
        if others := [key for cell in cells for key in cell.others]:
            raise UnsupportedError(f"it is a custom cell, which also has the weight {others[0]}")
        shaped = [_shaped(own) for own in arrays]
        sides = [
            [own for cell, own in zip(cells, shaped, strict=True) if cell.backward == backward]
            for backward in (False, True)
        ]
        if not sides[0] or any(not _is_chain(side, ordered) for side in sides):
            raise UnsupportedError("the weights do not show how its cells are arranged")
        if not sides[1]:
            cell = self._stack(sides[0])
            return Recurrent(cell, reverse=self._hints.flag(self._name, "go_backwards", False))
        forward, backward = map(self._stack, sides)
        mode = self._hints.choice(self._name, "merge_mode", "concat", MERGES)
        return Bidirectional(forward, backward, merge=MERGES[mode])

    def _stack(self, side: list[tuple[Kind, list[np.ndarray]]]) -> AnyCell:
        cells = [self._cell(kind, *arrays) for kind, arrays in side]
        return cells[0] if len(cells) == 1 else MultiCell(tuple(cells))

    def _cell(
        self, kind: Kind, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray | None = None
    ) -> Cell:
        options: dict[str, Any] = {}
        writer = self._writer
        if not has_cudnn_layout(kind, kernel, bias):  # cuDNN's activations are fixed.
            options["activation_fn"] = self._activation("activation", "tanh")
            if kind != "simple":
                default = "sigmoid" if writer is None else writer.default_gate
                options["gate_fn"] = self._activation("recurrent_activation", default)
            if kind == "gru" and bias is not None:
                options["reset_after"] = bias.ndim == 2
            elif kind == "gru":
                default_after = writer is None or writer.default_reset_after
                options["reset_after"] = self._hints.flag(self._name, "reset_after", default_after)
        return keras_cell(kind, kernel, recurrent, bias, **options)

    def _activation(self, option: str, default: str) -> str:
        value = self._hints.ask(self._name, option, default)
        try:
            return activation_name(value, self._writer)
        except UnsupportedError as reason:
            raise InteropError(f"{self._name!r} cannot be loaded: {reason}.") from reason


def _shaped(arrays: list[np.ndarray]) -> tuple[Kind, list[np.ndarray]]:
    """The kind of cell, which the recurrent kernel's shape tells, and its two or three arrays."""
    if len(arrays) > 3:
        arrays = fuse_gates("lstm" if len(arrays) == 12 else "gru", arrays)
    kernel, recurrent, *bias = arrays
    if kernel.ndim == recurrent.ndim == 2 and kernel.shape[1] == recurrent.shape[1]:
        units, width = recurrent.shape
        kind = kind_with(width / units) if units else None
        biases = [(width,), *[(2 * width,)] * (kind != "simple"), *[(2, width)] * (kind == "gru")]
        if kind and all(one.shape in biases for one in bias):
            return kind, arrays
    shapes = ", ".join(str(array.shape) for array in arrays)
    raise UnsupportedError(f"no SimpleRNN, LSTM or GRU has weights of the shapes {shapes}")


def _is_chain(side: list[tuple[Kind, list[np.ndarray]]], ordered: bool) -> bool:
    """Whether these cells, in this order, can only be a stack."""
    if not ordered and len({kind for kind, _ in side}) > 1:
        return False
    return all(lower[1].shape[0] == upper[0].shape[0] for (_, lower), (_, upper) in pairwise(side))
