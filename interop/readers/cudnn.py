"""Layers from cuDNN's weights: from its flat buffer, or from the pieces by name."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from interop._cudnn_layout import buffer_layout, suffixes
from interop._description import AnyCell, Bidirectional, Cell, Dropout, Kind, Recurrent, Stack
from interop._errors import InteropError
from interop._limits import check_entries
from interop.readers._cells import as_weights, cell_from_rows


def read_buffer(
    buffer: Any,
    *,
    kind: Kind,
    in_features: int,
    hidden_features: int,
    num_layers: int,
    bidirectional: bool,
) -> Stack:
    if kind not in ("lstm", "gru"):
        raise InteropError(f"kind is {kind!r}. Pass 'lstm' or 'gru'.")
    sizes = {
        "in_features": in_features,
        "hidden_features": hidden_features,
        "num_layers": num_layers,
    }
    for name, size in sizes.items():
        if operator.index(size) < 1:
            raise InteropError(f"{name} is {size}. Pass a positive number.")
    check_entries("The buffer", num_layers)
    layout = buffer_layout(kind, in_features, hidden_features, num_layers, bidirectional)
    ends = np.cumsum([math.prod(shape) for _, shape in layout])
    flat = as_weights("The buffer", np.array(buffer))
    if flat.shape != (ends[-1],):
        raise InteropError(
            f"The buffer has shape {flat.shape}, but kind={kind!r}, bidirectional={bidirectional} "
            f"and {sizes} need {(int(ends[-1]),)}. Pass the sizes that it was trained with."
        )
    pieces = zip(layout, np.split(flat, ends[:-1]), strict=True)
    arrays = {name: piece.reshape(shape) for (name, shape), piece in pieces}
    return named_stack(arrays, kind, num_layers, bidirectional)


def named_cell(arrays: Mapping[str, np.ndarray], suffix: str, kind: Kind, activation: str) -> Cell:
    """The cell whose parameter names end in `suffix`."""
    projection = arrays.get(f"weight_hr{suffix}")
    has_bias = f"bias_ih{suffix}" in arrays
    return cell_from_rows(
        kind,
        "cudnn",
        (arrays[f"weight_ih{suffix}"], arrays[f"weight_hh{suffix}"]),
        (arrays[f"bias_ih{suffix}"], arrays[f"bias_hh{suffix}"]) if has_bias else None,
        projection_kernel=None if projection is None else projection.T,
        activation_fn=activation,
    )


def named_stack(
    arrays: Mapping[str, np.ndarray],
    kind: Kind,
    num_layers: int,
    bidirectional: bool,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    time_major: bool = False,
) -> Stack:
    """The layers of a multi-layer network; `dropout` applies between them."""
    layers: list[Recurrent | Bidirectional] = []
    for layer in range(num_layers):
        cells: list[AnyCell] = [
            named_cell(arrays, suffix, kind, activation)
            for suffix in suffixes(layer, bidirectional)
        ]
        if dropout and layer < num_layers - 1:
            cells = [Dropout(cell, output_rate=dropout) for cell in cells]
        layers.append(
            Bidirectional(cells[0], cells[1], time_major=time_major)
            if bidirectional
            else Recurrent(cells[0], time_major=time_major)
        )
    return Stack(tuple(layers))
