"""Flax's own recurrent modules in memory: NNX modules, and Linen modules with their parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import linen, nnx

from interop._description import Bidirectional, Cell, Kind, Layer, Recurrent
from interop._errors import InteropError, UnsupportedError
from interop._gates import GATE_ORDERS, gate_count
from interop.readers._cells import check_shapes

CELL_KINDS: dict[type, Kind] = {
    getattr(library, name): kind
    for library in (nnx, linen)
    for name, kind in dict[str, Kind](
        LSTMCell="lstm", OptimizedLSTMCell="lstm", GRUCell="gru", SimpleCell="simple"
    ).items()
}
_CONCATENATIONS = (nnx.Bidirectional.merge_fn, linen.Bidirectional.merge_fn)


def read_module(module: Any, params: Mapping[str, Any] | None) -> Layer | Cell:
    """A cell as a cell, and an `RNN` or a `Bidirectional` as a layer."""
    if isinstance(module, linen.Module):
        if params is None and module.scope is not None:
            params = module.variables
        if params is None:
            raise InteropError("A Linen module holds no weights. Pass its params as well.")
        params = linen.meta.unbox(params.get("params", params))
    elif params is not None:
        raise InteropError(f"params is for Linen modules, not {type(module).__name__}. Omit it.")

    # Exact types, because a subclass may compute anything.
    if type(module) in (nnx.RNN, linen.RNN):
        return Recurrent(
            _cell(module.cell, _child(params, "cell")),
            reverse=module.reverse,
            keep_order=module.keep_order,
            time_major=module.time_major,
        )
    if type(module) in (nnx.Bidirectional, linen.Bidirectional):
        return _bidirectional(module, params)
    return _cell(module, params)


def _bidirectional(module: Any, params: Any) -> Bidirectional:
    cells: dict[int, Cell] = {}
    for name in ("forward_rnn", "backward_rnn"):
        rnn = getattr(module, name)
        if type(rnn) not in (nnx.RNN, linen.RNN):
            raise UnsupportedError(f"{name} is a {type(rnn).__name__}. Only Flax's RNN is read.")
        if id(rnn.cell) not in cells:
            cells[id(rnn.cell)] = _cell(rnn.cell, _child(_child(params, name), "cell"))
    return Bidirectional(
        cells[id(module.forward_rnn.cell)],
        cells[id(module.backward_rnn.cell)],
        merge="concat" if module.merge_fn in _CONCATENATIONS else module.merge_fn,
        time_major=module.time_major,
    )


def _child(params: Any, name: str) -> Any:
    if params is not None and name not in params:
        raise InteropError(
            f"params has {sorted(params)} and lacks {name!r}. Pass the part that belongs to this "
            "module. A cell that was made inside a compact method keeps its weights beside the "
            "RNN's, under a name such as 'LSTMCell_0': pass that cell and those weights."
        )
    return None if params is None else params[name]


def _cell(module: Any, params: Any) -> Cell:
    name = type(module).__name__
    if type(module) not in CELL_KINDS:
        raise UnsupportedError(
            f"from_flax takes Flax's LSTMCell, OptimizedLSTMCell, GRUCell, SimpleCell, RNN or "
            f"Bidirectional, not {name}. Any NNX cell also runs as it is in jaxrnn.RNN."
        )
    if module.carry_init not in (None, nnx.initializers.zeros):
        raise UnsupportedError(
            f"{name} has its own carry_init, and jaxrnn's cells start from zeros. "
            "Remove it, and pass initial_carry when you call the layer."
        )
    kind = CELL_KINDS[type(module)]
    if params is None:
        params = nnx.to_pure_dict(nnx.state(module, nnx.Param))
    inputs, hidden = (_dense_layers(params, side, kind) for side in "ih")
    kernel, recurrent = (_joined(side, "kernel") for side in (inputs, hidden))
    width = len(recurrent)
    arrays: dict[str, Any] = {
        "kernel": kernel,
        "recurrent_kernel": recurrent,
        "bias": _joined(hidden if kind == "lstm" else inputs, "bias"),
    }
    columns = gate_count(kind) * width
    shapes = [(len(kernel), columns), (width, columns), (columns,)]
    check_shapes(name, arrays, dict(zip(arrays, shapes, strict=True)))
    if kind == "gru" and "bias" in hidden[-1]:
        arrays["hidden_bias"] = np.array(hidden[-1]["bias"])[-width:]
    if kind == "simple" and module.residual:  # Flax adds the carry inside the activation.
        wide = np.promote_types(recurrent.dtype, np.float32)
        arrays = {key: array.astype(wide) for key, array in arrays.items()}
        arrays["recurrent_kernel"] += np.eye(width, dtype=wide)
    # Functions pass through unchanged, as jaxrnn's cells take a function or its name.
    options: dict[str, Any] = {
        "activation_fn": module.activation_fn,
        "gate_fn": getattr(module, "gate_fn", "sigmoid"),
    }
    return Cell(kind=kind, **(options | arrays))


def _dense_layers(params: Any, side: str, kind: Kind) -> list[Any]:
    """The one fused layer of the input or hidden side, or one layer for each gate."""
    if f"dense_{side}" in params:
        return [params[f"dense_{side}"]]
    names = [side] if kind == "simple" else [side + gate for gate in GATE_ORDERS["jaxrnn"][kind]]
    # NNX escapes the keyword `if`.
    return [_child(params, f"{name}_" if f"{name}_" in params else name) for name in names]


def _joined(layers: list[Any], name: str) -> np.ndarray:
    return np.concatenate([np.asarray(_child(layer, name)) for layer in layers], axis=-1)
