"""Runs one recurrent layer in real Keras, on the file's arrays exactly as they are stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from interop._description import AnyCell, Bidirectional, Cell, Layer, MultiCell, Recurrent
from interop._errors import UnsupportedError
from interop._extras import require
from interop._gates import gate_count
from interop._keras_words import MERGE_MODES
from interop._parts import cells_of, swap_states, without_dropout
from interop._probes import length_mask
from interop.verification._recording import LayerRecording, NotComparedError, record_layer
from interop.verification._stored import Stored, holds_values_of
from interop.writers.keras import Keras, call_keras
from interop.writers.keras._cells import keras_cell
from interop.writers.keras._recurrent import take_states

_CELL_OPTIONS = ("units", "activation", "recurrent_activation", "use_bias", "reset_after")
_AS_JAXRNN = {"return_sequences": True, "return_state": True, "zero_output_for_mask": True}
Entry = Mapping[str, Any]


def record_keras_layer(
    layer: Layer, entry: Entry | None, stored: Sequence[Stored], generation: int
) -> LayerRecording:
    """`entry` is the file's config of the layer. jaxrnn's reading stands in for what is missing."""
    if not isinstance(layer, Recurrent | Bidirectional):
        raise NotComparedError("Keras has no such layer")
    keras = Keras(generation)
    sides = [layer.cell] if isinstance(layer, Recurrent) else [layer.forward, layer.backward]
    arrays = _stored_arrays(sides, stored)
    origin = f"{'the file' if arrays else 'jaxrnn'}'s arrays and "
    origin += "the file's config" if entry and arrays else "the options that jaxrnn settled on"
    try:
        if entry is None or arrays is None:
            entry = _entry_of(keras, layer, sides)
        arrays = arrays or [[keras_cell(keras, c).weights for c in cells_of(s)] for s in sides]
    except UnsupportedError as reason:
        raise NotComparedError("Keras has no such layer") from reason
    built = _build(keras, entry)
    built.build((None, None, len(arrays[0][0][0])))
    directions = [built] if len(sides) == 1 else [built.forward_layer, built.backward_layer]
    for direction, own in zip(directions, arrays, strict=True):
        weights = [array for cell in own for array in cell]
        converts = generation == 2 and type(direction).__name__ != "RNN"
        direction.set_weights(_converted(direction, weights) if converts else weights)

    def run(inputs: np.ndarray, lengths: np.ndarray, carry: list[np.ndarray]) -> tuple[Any, Any]:
        states = iter(swap_states(layer, carry))
        nested = [state for side in sides for state in take_states(side, states)]
        mask = length_mask(lengths, inputs.shape[1])
        results = call_keras(built, inputs, mask=mask, initial_state=nested)
        outputs = np.concatenate(results[: -len(carry)], -1)
        if getattr(built, "go_backwards", False):  # Keras puts a row's padding first.
            outputs = np.stack(
                [np.roll(row, n, 0) for row, n in zip(outputs, lengths, strict=True)]
            )
            if getattr(layer, "keep_order", False):
                for row, n in zip(outputs, lengths, strict=True):
                    row[:n] = row[:n][::-1].copy()
        return swap_states(layer, results[-len(carry) :]), outputs

    return record_layer(layer, f"Keras {keras.package.__version__} with {origin}", run)


def _build(keras: Keras, entry: Entry, go_backwards: bool | None = None) -> Any:
    """From plain options alone, so that nothing in the file is deserialised."""
    name, config, layers = entry["class_name"], entry["config"], keras.package.layers
    if name == "Bidirectional":
        backward = _build(keras, config.get("backward_layer") or config["layer"], True)
        forward = _build(keras, config["layer"], False)
        return layers.Bidirectional(forward, config["merge_mode"], backward_layer=backward)
    if name == "StackedRNNCells":
        return [_build(keras, cell) for cell in config["cells"]]
    options = {key: config[key] for key in _CELL_OPTIONS if key in config}
    options |= {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    if name.endswith("Cell"):
        return getattr(layers, name)(**options)
    reverse = config.get("go_backwards", False) if go_backwards is None else go_backwards
    flags = _AS_JAXRNN | {"go_backwards": reverse}
    if name == "RNN":
        return layers.RNN(_build(keras, config["cell"]), **flags)
    return getattr(layers, name)(**options, **flags)


def _entry_of(keras: Keras, layer: Recurrent | Bidirectional, sides: list[AnyCell]) -> Entry:
    def of_side(side: AnyCell, reverse: bool) -> Entry:
        stack = without_dropout(side)
        parts = stack.cells if isinstance(stack, MultiCell) else [side]
        cells = [keras_cell(keras, part) for part in parts]
        if not isinstance(stack, MultiCell):
            config = cells[0].options | {"go_backwards": reverse}
            return {"class_name": cells[0].class_name, "config": config}
        inner = [{"class_name": f"{c.class_name}Cell", "config": c.options} for c in cells]
        cell = {"class_name": "StackedRNNCells", "config": {"cells": inner}}
        return {"class_name": "RNN", "config": {"cell": cell, "go_backwards": reverse}}

    if isinstance(layer, Recurrent):
        return of_side(layer.cell, layer.reverse)
    config = {"layer": of_side(sides[0], False), "backward_layer": of_side(sides[1], True)}
    return {
        "class_name": "Bidirectional",
        "config": config | {"merge_mode": MERGE_MODES[layer.merge]},
    }


def _stored_arrays(
    sides: list[AnyCell], stored: Sequence[Stored]
) -> list[list[list[np.ndarray]]] | None:
    """For each direction and cell. The file, and not the description, says which is backward."""
    taken: list[range] = []
    for cell in (cell for side in sides for cell in cells_of(side)):
        if (place := _place_of(cell, stored, taken)) is None:
            return None
        taken.append(place)
    places = iter(taken)
    groups = [list(islice(places, len(cells_of(side)))) for side in sides]
    groups.sort(key=lambda group: ("backward_" in stored[group[0].start].key, group[0].start))
    return [[[stored[at].read() for at in place] for place in group] for group in groups]


def _place_of(cell: Cell, stored: Sequence[Stored], taken: list[range]) -> range | None:
    """Keras stores a kernel, a recurrent kernel and a bias; Keras 1 did so for each gate."""
    gates = gate_count(cell.kind)
    for blocks in dict.fromkeys((1, gates)):
        pairs = list(
            zip(
                np.hsplit(cell.kernel, blocks),
                np.hsplit(cell.recurrent_kernel, blocks),
                strict=True,
            )
        )
        for start in range(len(stored) - 1):
            is_free = not any(start in place for place in taken)
            if is_free and any(all(map(holds_values_of, stored[start:], pair)) for pair in pairs):
                return range(start, start + blocks * (2 + (cell.bias is not None)))
    return None


def _converted(layer: Any, weights: list[np.ndarray]) -> list[np.ndarray]:
    """Keras 2's own conversion of the layouts of Keras 1 and of the CuDNN layers."""
    formats = require("tf_keras.src.saving.legacy.hdf5_format", "Verifying")
    version = "1" if len(weights) > len(layer.weights) else "2"
    return formats.preprocess_weights_for_loading(layer, weights, version)
