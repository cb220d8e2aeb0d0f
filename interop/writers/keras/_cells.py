"""A described cell as the options and weights of Keras's SimpleRNN, LSTM or GRU."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from interop._description import AnyCell, Cell, Dropout
from interop._gates import GATE_ORDERS, reorder, split_biases
from interop._keras_words import CLASS_NAMES
from interop._parts import hidden_features, unusual_features, without_dropout
from interop.writers.keras._target import Keras

_CANDIDATES = "hgn"  # The blocks that take activation_fn; the others take gate_fn.


class KerasCell(NamedTuple):
    class_name: str
    options: dict[str, Any]
    weights: list[np.ndarray]


def keras_cell(keras: Keras, wrapped: AnyCell) -> KerasCell:
    """Of one cell, which may have dropout around it."""
    cell = without_dropout(wrapped)
    if not isinstance(cell, Cell):
        keras.refuse(f"a {type(cell).__name__} inside a Keras layer")
    able = "a SavedModel or a TF1 checkpoint"
    if features := unusual_features(cell):
        keras.refuse(f"an LSTM with {' and '.join(features)}", able)
    activation, candidate_scale = keras.activation(cell.activation_fn)
    options = {
        "units": hidden_features(cell),
        "activation": activation,
        "use_bias": cell.bias is not None,
    }
    if cell.kind == "lstm" and candidate_scale != 1:  # It also acts on c, which has no weights.
        keras.refuse(f"an LSTM whose activation_fn is {cell.activation_fn}")
    gate_scale = 1.0
    if cell.kind != "simple":
        options["recurrent_activation"], gate_scale = keras.activation(cell.gate_fn)
    if cell.kind == "gru":
        options["reset_after"] = cell.reset_after
    if isinstance(wrapped, Dropout) and wrapped.variational:  # Keras has no other kind.
        options |= {"dropout": wrapped.input_rate, "recurrent_dropout": wrapped.state_rate}

    weights = [cell.kernel, cell.recurrent_kernel]
    if cell.bias is not None:
        two_sets = cell.kind == "gru" and cell.reset_after
        weights.append(np.stack(split_biases(cell)) if two_sets else cell.bias)
    if (candidate_scale, gate_scale) != (1, 1):
        gates = GATE_ORDERS["jaxrnn"][cell.kind]
        scales = [candidate_scale if gate in _CANDIDATES else gate_scale for gate in gates]
        columns = np.repeat(scales, hidden_features(cell))
        weights = [(array * columns).astype(array.dtype) for array in weights]
    weights = [reorder(array, cell.kind, target="keras") for array in weights]
    return KerasCell(CLASS_NAMES[cell.kind], options, weights)
