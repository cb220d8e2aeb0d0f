"""Keras's arrays of one cell, in each layout that it has used, as a neutral cell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from interop._description import Cell, Kind
from interop._errors import InteropError
from interop._gates import GATE_ORDERS, gate_count, join_biases, reorder

# Keras 1 kept a kernel, a recurrent kernel and a bias for each gate, in these orders.
KERAS1_GATES: dict[Kind, str] = {"lstm": "icfo", "gru": "zrh"}
_KERAS1_LETTERS = str.maketrans("gn", "ch")


def fuse_gates(kind: Kind, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Keras 2's three arrays from Keras 1's three for each gate."""
    fused = GATE_ORDERS["keras"][kind].translate(_KERAS1_LETTERS)
    starts = [3 * KERAS1_GATES[kind].index(gate) for gate in fused]
    return [np.concatenate([arrays[start + i] for start in starts], axis=-1) for i in range(3)]


def has_cudnn_layout(kind: Kind, kernel: np.ndarray, bias: np.ndarray | None) -> bool:
    """Whether a CuDNNLSTM or CuDNNGRU wrote these. The doubled bias is the only sign."""
    return kind != "simple" and bias is not None and bias.shape == (2 * kernel.shape[-1],)


def keras_cell(
    kind: Kind,
    kernel: np.ndarray,
    recurrent_kernel: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    activation_fn: str = "tanh",
    gate_fn: str = "sigmoid",
    reset_after: bool = True,
) -> Cell:
    """The cell that Keras computes with these arrays, which may be in the CuDNN layers' layout."""
    gates = gate_count(kind)
    if has_cudnn_layout(kind, kernel, bias) and (kind == "lstm" or reset_after):
        # Each gate's block holds a row-major [H, width] matrix, whatever shape it declares.
        kernel, recurrent_kernel = (
            np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(matrix, gates)])
            for matrix in (kernel, recurrent_kernel)
        )
        bias = np.reshape(bias, (2, -1))  # type: ignore[arg-type]
    elif bias is not None:
        expected = (2,) * (kind == "gru" and reset_after) + kernel.shape[-1:]
        if bias.shape != expected:
            variant = f" with reset_after={reset_after}" * (kind == "gru")
            raise InteropError(
                f"its bias has shape {bias.shape}, and a {kind} cell{variant} needs {expected}"
            )
    hidden_bias = None
    if bias is not None:
        bias = reorder(bias, kind, source="keras")
        if bias.ndim == 2:
            bias, hidden_bias = join_biases(bias[0], bias[1], kind)
    return Cell(
        kind=kind,
        kernel=reorder(kernel, kind, source="keras"),
        recurrent_kernel=reorder(recurrent_kernel, kind, source="keras"),
        bias=bias,
        hidden_bias=hidden_bias,
        activation_fn=activation_fn,
        gate_fn=gate_fn,
        reset_after=reset_after,
    )
