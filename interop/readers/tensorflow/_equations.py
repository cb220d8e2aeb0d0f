"""One cell's weights as a graph applies them, comparable between steps without copying them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from interop._description import Cell, Kind
from interop.readers._cells import as_weights
from interop.readers.tensorflow._constants import array_identity


class Gate(NamedTuple):
    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    bias: np.ndarray | None
    peephole: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Equations:
    """
    Attributes:
        gates: In jaxrnn's order.
        options: The fields of `Cell` that are not arrays.
        update_takes_new: A GRU's update gate weights the candidate and not the old state.
    """

    kind: Kind
    gates: tuple[Gate, ...]
    options: dict[str, Any] = field(default_factory=dict)
    hidden_bias: np.ndarray | None = None
    projection_kernel: np.ndarray | None = None
    update_takes_new: bool = False

    @cached_property
    def key(self) -> Hashable:
        """Equal for steps that apply the same weights in the same way."""
        arrays = [array for gate in self.gates for array in gate]
        arrays += [self.hidden_bias, self.projection_kernel]
        options = (self.kind, self.update_takes_new, *sorted(self.options.items()))
        return (*options, *map(array_identity, arrays))

    @property
    def state_widths(self) -> tuple[int, ...]:
        out_features, hidden_features = self.gates[0].recurrent_kernel.shape
        return (hidden_features, out_features) if self.kind == "lstm" else (out_features,)

    def fits(self) -> bool:
        """Whether every gate has the same shapes, so that nothing relies on broadcasting."""
        shapes = {(gate.kernel.shape, gate.recurrent_kernel.shape) for gate in self.gates}
        vectors = [self.hidden_bias, *(item for gate in self.gates for item in gate[2:])]
        sizes = {vector.size for vector in vectors if vector is not None}
        return len(shapes) == 1 and sizes <= {1, self.state_widths[0]}

    def cell(self) -> Cell:
        gates = list(self.gates)
        if self.update_takes_new:  # 1 - sigmoid(x) is sigmoid(-x).
            kernel, recurrent_kernel, bias, _ = gates[1]
            gates[1] = Gate(-kernel, -recurrent_kernel, None if bias is None else -bias)
        kernels, recurrent_kernels, biases, peepholes = zip(*gates, strict=True)
        kernel = as_weights("A kernel", np.concatenate(kernels, axis=1))

        def rows(vectors: Any) -> np.ndarray:
            filled = np.zeros((len(vectors), self.state_widths[0]), kernel.dtype)
            for row, vector in zip(filled, vectors, strict=True):
                row[:] = 0 if vector is None else vector
            return filled

        arrays: dict[str, Any] = {"recurrent_kernel": np.concatenate(recurrent_kernels, axis=1)}
        if any(bias is not None for bias in (*biases, self.hidden_bias)):
            arrays["bias"] = rows(biases).ravel()
            if self.kind == "gru" and self.options["reset_after"]:
                arrays["hidden_bias"] = rows([self.hidden_bias])[0]
        if any(peephole is not None for peephole in peepholes):
            arrays["peepholes"] = rows(peepholes)[[0, 1, 3]]
        if self.projection_kernel is not None:
            arrays["projection_kernel"] = self.projection_kernel
        arrays = {name: array.astype(kernel.dtype, copy=False) for name, array in arrays.items()}
        return Cell(kind=self.kind, kernel=kernel, **(self.options | arrays))
