"""The neutral description of recurrent layers that every reader makes and every writer takes.

It mirrors jaxrnn's modules as plain data, so that reading a file needs no JAX. Gates are ordered
i, f, g, o in an LSTM and r, z, n in a GRU. Parts that share weights are the same object.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

Kind = Literal["simple", "lstm", "gru"]
Merge = Literal["concat", "sum", "mul", "average", "pair"]

# `jaxrnn.activations.NAMES`, for the readers, which do not import JAX. A test keeps them equal.
ACTIVATIONS = (
    *("linear", "tanh", "sigmoid", "hard_sigmoid_keras2", "hard_sigmoid_keras3", "hard_tanh"),
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus"),
    *("softsign", "exponential", "softmax", "log_softmax"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """One cell with G gates, input width D, hidden width H and output width P (H unless projected).

    Arrays and options carry the names that they have on jaxrnn's cells. A forget bias that the
    source adds at run time is already part of `bias`.
    """

    kind: Kind
    kernel: np.ndarray  # [D, G * H]
    recurrent_kernel: np.ndarray  # [P, G * H]
    bias: np.ndarray | None = None  # [G * H]
    hidden_bias: np.ndarray | None = None  # [H]; in a reset-after GRU that has `bias`
    peepholes: np.ndarray | None = None  # [3, H]; i, f, o
    projection_kernel: np.ndarray | None = None  # [H, P]
    activation_fn: str = "tanh"
    gate_fn: str = "sigmoid"
    reset_after: bool = True
    cell_clip: float | None = None
    projection_clip: float | None = None


@dataclass(frozen=True, eq=False)
class MultiCell:
    """Cells applied one after another within each step."""

    cells: tuple[AnyCell, ...]


@dataclass(frozen=True, eq=False)
class Residual:
    """A cell whose input is added to its output."""

    cell: AnyCell


@dataclass(frozen=True, eq=False)
class Dropout:
    """A cell with dropout while training; inference is that of `cell`."""

    cell: AnyCell
    input_rate: float = 0.0
    output_rate: float = 0.0
    state_rate: float = 0.0
    variational: bool = False


AnyCell = Cell | MultiCell | Residual | Dropout


@dataclass(frozen=True, eq=False)
class Recurrent:
    """A cell run over a sequence, as `jaxrnn.RNN`."""

    cell: AnyCell
    reverse: bool = False
    keep_order: bool = False
    time_major: bool = False


@dataclass(frozen=True, eq=False)
class Bidirectional:
    """As `jaxrnn.Bidirectional`: `backward` reads last to first and its outputs are realigned."""

    forward: AnyCell
    backward: AnyCell
    merge: Merge = "concat"
    time_major: bool = False


@dataclass(frozen=True, eq=False)
class Stack:
    """Layers applied one after another to the whole sequence, as `jaxrnn.StackedRNN`."""

    layers: tuple[Layer, ...]


Layer = Recurrent | Bidirectional | Stack
