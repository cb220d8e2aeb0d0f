"""Describes jaxrnn's modules with their current weights: the reverse of `_build`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx

import jaxrnn
from interop import _description as described
from interop._errors import UnsupportedError
from interop._source import Description
from interop.model._build import CELL_ARRAYS

# The description of each cell so far, by the module's id, so that a shared cell stays one object.
Described = dict[int, Any]

_KINDS: dict[type, described.Kind] = {
    jaxrnn.SimpleRNNCell: "simple",
    jaxrnn.LSTMCell: "lstm",
    jaxrnn.GRUCell: "gru",
    jaxrnn.CudnnCompatibleGRUCell: "gru",
}
OWN_LAYERS = (jaxrnn.RNN, jaxrnn.Bidirectional, jaxrnn.StackedRNN)
_AROUND_CELLS = (
    jaxrnn.MultiRNNCell,
    jaxrnn.DropoutWrapper,
    jaxrnn.ResidualWrapper,
    jaxrnn.DeviceWrapper,
)
_CELL_OPTIONS = ("activation_fn", "gate_fn", "reset_after", "cell_clip", "projection_clip")


def describe_module(module: nnx.Module) -> Description:
    """The outermost recurrent layers and cells in any module, and its other arrays by path."""
    description = Description(format="jaxrnn module", layers={})
    seen: Described = {}
    claimed: list[tuple[Any, ...]] = []

    def is_free(path: tuple[Any, ...]) -> bool:
        return not any(path[: len(outer)] == outer for outer in claimed)

    for path, part in sorted(nnx.iter_modules(module), key=lambda found: len(found[0])):
        name = ".".join(map(str, path)) or "rnn"
        if is_free(path) and type(part) in (*OWN_LAYERS, *_KINDS, *_AROUND_CELLS):
            layer = part if type(part) in OWN_LAYERS else jaxrnn.RNN(part)
            description.layers[name] = describe_layer(layer, seen)
            claimed.append(path)
    for path, variable in nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState))):
        if is_free(path):
            description.tensors[".".join(map(str, path))] = np.asarray(variable[...])
    return description


def describe_layer(layer: Any, seen: Described | None = None) -> described.Layer:
    seen = {} if seen is None else seen
    if type(layer) is jaxrnn.RNN:
        cell = _describe_cell(layer.cell, seen)
        return described.Recurrent(cell, layer.reverse, layer.keep_order, layer.time_major)
    if type(layer) is jaxrnn.Bidirectional:
        sides = (_tower(side, seen) for side in (layer.forward_rnn, layer.backward_rnn))
        merge = _named(layer.merge_fn, "merge_fn")
        return described.Bidirectional(next(sides), next(sides), merge, layer.time_major)
    if type(layer) is jaxrnn.StackedRNN:
        inner = (describe_layer(one, seen) for one in layer.layers)
        return described.Stack(tuple(_with_time_major(one, layer.time_major) for one in inner))
    raise _unknown(layer)


def _describe_cell(cell: Any, seen: Described) -> described.AnyCell:
    if id(cell) not in seen:
        seen[id(cell)] = _new_cell(cell, seen)
    return seen[id(cell)]


def _new_cell(cell: Any, seen: Described) -> described.AnyCell:
    if type(cell) in _KINDS:
        parameters = {name: getattr(cell, name, None) for name in CELL_ARRAYS}
        fields = {name: np.asarray(p[...]) for name, p in parameters.items() if p is not None}
        fields |= {n: _named(getattr(cell, n), n) for n in _CELL_OPTIONS if hasattr(cell, n)}
        return described.Cell(kind=_KINDS[type(cell)], **fields)  # type: ignore[arg-type]
    if type(cell) is jaxrnn.MultiRNNCell:
        return described.MultiCell(tuple(_describe_cell(inner, seen) for inner in cell.cells))
    if type(cell) is jaxrnn.DropoutWrapper:
        rates = map(float, (cell.input_rate, cell.output_rate, cell.state_rate))
        inner = _describe_cell(cell.cell, seen)
        return described.Dropout(inner, next(rates), next(rates), next(rates), cell.variational)
    if type(cell) is jaxrnn.ResidualWrapper:
        _named(cell.residual_fn, "residual_fn")
        return described.Residual(_describe_cell(cell.cell, seen))
    if type(cell) is jaxrnn.DeviceWrapper:
        return _describe_cell(cell.cell, seen)
    raise _unknown(cell)


def _tower(layer: Any, seen: Described) -> described.AnyCell:
    """One direction of a `Bidirectional`, in which a stack of layers equals a stack of cells."""
    if type(layer) is jaxrnn.StackedRNN:
        return described.MultiCell(tuple(_tower(inner, seen) for inner in layer.layers))
    if type(layer) is not jaxrnn.RNN:
        raise _unknown(layer)
    return _describe_cell(layer.cell, seen)


def _with_time_major(layer: described.Layer, time_major: bool) -> described.Layer:
    """A stack hands its own layout to its layers."""
    if isinstance(layer, described.Stack):
        return described.Stack(tuple(_with_time_major(one, time_major) for one in layer.layers))
    return replace(layer, time_major=time_major)


def _named(value: Any, option: str) -> Any:
    if callable(value):
        raise UnsupportedError(
            f"{option} is a Python function, which other formats cannot hold. Use a named one."
        )
    return value


def _unknown(module: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(module).__name__} is Python code that other formats cannot hold. "
        "Use jaxrnn's own cells, wrappers and layers."
    )
