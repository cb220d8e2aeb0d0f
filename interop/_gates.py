"""Gate orders and bias rules of every format, in both directions."""

from __future__ import annotations

from typing import Literal

import numpy as np

from interop._description import Cell, Kind

Convention = Literal["jaxrnn", "tf1", "keras", "cudnn", "onnx"]

# PyTorch follows cuDNN; Flax follows jaxrnn.
GATE_ORDERS: dict[Convention, dict[Kind, str]] = {
    "jaxrnn": {"simple": "h", "lstm": "ifgo", "gru": "rzn"},
    "tf1": {"simple": "h", "lstm": "igfo", "gru": "rzn"},
    "keras": {"simple": "h", "lstm": "ifgo", "gru": "zrn"},
    "cudnn": {"simple": "h", "lstm": "ifgo", "gru": "rzn"},
    "onnx": {"simple": "h", "lstm": "iofg", "gru": "zrn"},
}


def gate_count(kind: Kind) -> int:
    return len(GATE_ORDERS["jaxrnn"][kind])


def reorder(
    array: np.ndarray, kind: Kind, *, source: Convention = "jaxrnn", target: Convention = "jaxrnn"
) -> np.ndarray:
    """Rearranges the gate blocks of the last axis; makes no copy where the orders agree."""
    have, want = GATE_ORDERS[source][kind], GATE_ORDERS[target][kind]
    if have == want:
        return array
    blocks = dict(zip(have, np.split(array, len(have), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in want], axis=-1)


def join_biases(
    input_bias: np.ndarray, recurrent_bias: np.ndarray, kind: Kind, *, reset_after: bool = True
) -> tuple[np.ndarray, np.ndarray | None]:
    """`(bias, hidden_bias)` from the two sets, in jaxrnn's order, that cuDNN and others keep."""
    bias = input_bias + recurrent_bias
    if kind != "gru" or not reset_after:
        return bias, None
    # The reset gate scales the candidate's recurrent bias, so that one cannot be summed.
    candidate = slice(2 * len(bias) // 3, None)
    bias[candidate] = input_bias[candidate]
    return bias, recurrent_bias[candidate]


def split_biases(cell: Cell) -> tuple[np.ndarray, np.ndarray]:
    """An input and a recurrent set, in jaxrnn's order, that compute what `cell` does."""
    recurrent_bias = np.zeros(cell.kernel.shape[-1], cell.kernel.dtype)
    input_bias = recurrent_bias.copy() if cell.bias is None else cell.bias
    if cell.hidden_bias is not None:
        recurrent_bias[-len(cell.hidden_bias) :] = cell.hidden_bias
    return input_bias, recurrent_bias


def kind_with(gates: float) -> Kind | None:
    """The kind of cell that has this many gates."""
    return next((kind for kind in GATE_ORDERS["jaxrnn"] if gate_count(kind) == gates), None)
