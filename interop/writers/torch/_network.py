"""A described layer as PyTorch's `nn.LSTM`, `nn.GRU` or `nn.RNN`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from interop._cudnn_layout import suffixes
from interop._description import AnyCell, Bidirectional, Cell, Kind, Layer, MultiCell, Recurrent
from interop._errors import UnsupportedError, cannot_express
from interop._extras import require
from interop._gates import reorder, split_biases
from interop._parts import (
    hidden_features,
    in_features,
    is_time_major,
    levels_of,
    unusual_features,
    without_dropout,
)

_CLASSES = {"simple": "RNN", "lstm": "LSTM", "gru": "GRU"}


@dataclass(frozen=True)
class Network:
    """The arguments and the state dict of one `nn.LSTM`, `nn.GRU` or `nn.RNN`."""

    kind: Kind
    options: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"nn.{_CLASSES[self.kind]}({arguments})"

    def module(self, state: Mapping[str, Any] | None = None) -> Any:
        """In eval mode, with its own arrays or with `state`."""
        torch = require("torch", "Exporting to PyTorch")
        state = as_tensors(self.arrays) if state is None else state
        # On the meta device nothing is drawn, so the user's random stream is left alone.
        module = getattr(torch.nn, _CLASSES[self.kind])(**self.options, device="meta")
        module.load_state_dict(state, assign=True)
        return module.eval()


def network(layer: Layer, target: str = "PyTorch") -> Network:
    rows = [row for level in levels_of(layer) for row in _rows(level, target)]
    cells = [cell for row in rows for cell in row]
    for cell in cells:
        _check(cell, target)
    forms = {
        (len(row), cell.kind, cell.recurrent_kernel.shape, cell.activation_fn)
        for row in rows
        for cell in row
    }
    if len(forms) > 1:
        raise UnsupportedError(
            f"{target} cannot express layers or directions that differ in kind, width or number "
            "of directions. Export each layer on its own, or all to Keras or a SavedModel."
        )
    first, both = cells[0], len(rows[0]) == 2
    options: dict[str, Any] = {
        "input_size": in_features(first),
        "hidden_size": hidden_features(first),
        "num_layers": len(rows),
        "bias": any(cell.bias is not None for cell in cells),
        "batch_first": not is_time_major(layer),
        "bidirectional": both,
    }
    if first.kind == "simple":
        options["nonlinearity"] = first.activation_fn
    if first.projection_kernel is not None:
        options["proj_size"] = len(first.recurrent_kernel)
    arrays = {
        name + suffix: array
        for position, row in enumerate(rows)
        for suffix, cell in zip(suffixes(position, both), row, strict=True)
        for name, array in _parameters(cell, with_bias=bool(options["bias"])).items()
    }
    return Network(first.kind, options, arrays)


def run(module: Any, inputs: np.ndarray, lengths: np.ndarray, state: Any = None) -> tuple[Any, Any]:
    """The outputs, with zeros past the lengths, and PyTorch's final state."""
    torch = require("torch", "Running a PyTorch module")
    utilities, first = torch.nn.utils.rnn, module.batch_first
    sequences = torch.tensor(inputs, dtype=module.weight_ih_l0.dtype)
    packed = utilities.pack_padded_sequence(sequences, lengths.tolist(), first, False)
    with torch.no_grad():
        outputs, state = module(packed, state)
    steps = inputs.shape[first]
    return utilities.pad_packed_sequence(outputs, first, total_length=steps)[0].numpy(), state


def as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    torch = require("torch", "Exporting to PyTorch")
    return {name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()}


def _rows(level: Recurrent | Bidirectional, target: str) -> list[tuple[Cell, ...]]:
    """The cell of each direction, for each of PyTorch's layers."""
    if not isinstance(level, Bidirectional):
        if level.reverse:
            raise cannot_express(
                target, "a layer that only reads backwards", "Keras or a SavedModel"
            )
        return [(cell,) for cell in _chain(level.cell, target)]
    if level.merge != "concat":
        raise cannot_express(target, f"merge_fn={level.merge!r}", "Keras or a SavedModel")
    towers = _chain(level.forward, target), _chain(level.backward, target)
    if len(towers[0]) != len(towers[1]):
        raise cannot_express(target, "directions of different depth", "Keras or a SavedModel")
    rows: list[tuple[Cell, ...]] = list(zip(*towers, strict=True))
    return rows[:1] + [_kept_apart(*row) for row in rows[1:]]


def _kept_apart(forward: Cell, backward: Cell) -> tuple[Cell, Cell]:
    """PyTorch feeds both directions to the next layer, so each gets zero weights for the other."""
    return (
        replace(forward, kernel=np.pad(forward.kernel, [(0, len(backward.kernel)), (0, 0)])),
        replace(backward, kernel=np.pad(backward.kernel, [(len(forward.kernel), 0), (0, 0)])),
    )


def _chain(wrapped: AnyCell, target: str) -> list[Cell]:
    cell = without_dropout(wrapped)
    if isinstance(cell, MultiCell):
        return [found for inner in cell.cells for found in _chain(inner, target)]
    if not isinstance(cell, Cell):
        raise cannot_express(target, "a ResidualWrapper", "Keras, a TF1 checkpoint or a SavedModel")
    return [cell]


def _check(cell: Cell, target: str) -> None:
    features = unusual_features(cell)
    if len(cell.recurrent_kernel) < hidden_features(cell):  # The only projections that it takes.
        features.remove("a projection")
    if features:
        raise cannot_express(
            target, f"this LSTM with {' and '.join(features)}", "a TF1 checkpoint or a SavedModel"
        )
    if cell.kind == "gru" and not cell.reset_after:
        feature = "a GRU that resets before the recurrent product (reset_after=False)"
        raise cannot_express(target, feature, "Keras, a TF1 checkpoint or a SavedModel")
    if cell.kind != "simple" and cell.gate_fn != "sigmoid":
        raise cannot_express(target, f"gate_fn={cell.gate_fn!r}", "Keras or a SavedModel")
    if cell.activation_fn not in ("tanh", *["relu"] * (cell.kind == "simple")):
        raise cannot_express(
            target, f"activation_fn={cell.activation_fn!r}", "Keras or a SavedModel"
        )


def _parameters(cell: Cell, *, with_bias: bool) -> dict[str, np.ndarray]:
    arrays = {"weight_ih": cell.kernel, "weight_hh": cell.recurrent_kernel}
    if with_bias:
        arrays["bias_ih"], arrays["bias_hh"] = split_biases(cell)
    arrays = {name: reorder(array, cell.kind, target="cudnn").T for name, array in arrays.items()}
    if cell.projection_kernel is not None:
        arrays["weight_hr"] = cell.projection_kernel.T
    return arrays
