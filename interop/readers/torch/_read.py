"""Recurrent layers from PyTorch's parameters: those of a state dict, or of a module in memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from interop._cudnn_layout import buffer_layout
from interop._description import Cell, Kind, Layer
from interop._errors import InteropError, UnsupportedError
from interop._extras import require
from interop._gates import kind_with
from interop._hints import Hints
from interop._names import unused_name
from interop._source import Description
from interop.readers._cells import as_weights, check_shapes
from interop.readers.cudnn import named_cell, named_stack
from interop.readers.torch._tensors import read_tensors, to_numpy

_PARAMETER = re.compile(r"(weight_(ih|hh|hr)|bias_(ih|hh))(_l(?P<layer>\d{1,4})(_reverse)?)?")
_FIRST_KERNEL = re.compile(r"(.*\.|)weight_ih(_l0)?", re.DOTALL)
_NONLINEARITIES = ("tanh", "relu")


def read(path: Path, hints: Hints) -> Description:
    if hints.architecture is not None:
        raise InteropError(f"{path} is a PyTorch state dict and takes no architecture. Omit it.")
    tensors, skipped, metadata = read_tensors(path)
    description = Description(
        format="PyTorch state dict", layers={}, tensors=tensors, skipped=skipped
    )
    matches = [match for key in tensors if (match := _FIRST_KERNEL.fullmatch(key))]
    modules: dict[str, dict[str, np.ndarray]] = {match[1]: {} for match in matches}
    for key, array in tensors.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[:start] in modules:
                modules[key[:start]][key[start:]] = array
    for prefix, own in modules.items():
        single_cell = "weight_ih_l0" not in own
        name = unused_name(prefix.removesuffix(".") or "rnn", description.layers)
        try:
            kind, arrays = _standard_parameters(name, own, single_cell)
        except InteropError as error:
            description.refused[name] = str(error)
            continue
        activation = "tanh"
        if kind == "simple":
            recorded = metadata.get(f"{prefix}nonlinearity", metadata.get("nonlinearity"))
            activation = recorded or hints.choice(name, "nonlinearity", "tanh", _NONLINEARITIES)
            if activation not in _NONLINEARITIES:
                raise InteropError(f"{path} records the unknown nonlinearity {activation!r}.")
        description.layers[name] = _layer(arrays, kind, activation=activation)
        for key in own:
            if _PARAMETER.fullmatch(key):
                del tensors[prefix + key]
    return description


def read_module(module: Any) -> Layer | Cell:
    """An `nn.LSTM`, `nn.GRU` or `nn.RNN` as a layer, or one of their cells as a cell."""
    nn = require("torch", "from_torch").nn
    classes = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
    name = type(module).__name__
    base = next((cls for cls in classes if isinstance(module, cls)), None)
    if base is None:
        parts = module.named_modules() if isinstance(module, nn.Module) else ()
        inner = [key for key, part in parts if isinstance(part, classes)]
        remedy = f"Pass one of its submodules {inner}." if inner else "Files open with load()."
        raise UnsupportedError(
            f"from_torch takes nn.LSTM, nn.GRU, nn.RNN or one of their cells, not {name}. {remedy}"
        )
    if type(module).forward is not base.forward:
        raise UnsupportedError(
            f"{name} overrides forward(), so it may compute anything. If it computes what "
            f"nn.{base.__name__} does, load its state dict into one and pass that."
        )
    single_cell = isinstance(module, nn.RNNCellBase)
    if single_cell:
        keys = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
    else:
        layout = buffer_layout("lstm", 1, 1, module.num_layers, module.bidirectional, 1)
        keys = [key for key, _ in layout]
    # Attributes, unlike the state dict, give pruned and normalised weights as they are applied.
    found = {key: getattr(module, key, None) for key in keys}
    own = {key: to_numpy(value).copy() for key, value in found.items() if value is not None}
    kind, arrays = _standard_parameters(name, own, single_cell)
    activation = getattr(module, "nonlinearity", "tanh")
    if single_cell:
        return named_cell(arrays, "_l0", kind, activation)
    time_major = not module.batch_first
    return _layer(
        arrays, kind, activation=activation, dropout=module.dropout, time_major=time_major
    )


def _layer(arrays: Mapping[str, np.ndarray], kind: Kind, **options: Any) -> Layer:
    stack = named_stack(arrays, kind, *_depth_and_directions(arrays), **options)
    return stack if len(stack.layers) > 1 else stack.layers[0]


def _depth_and_directions(arrays: Mapping[str, np.ndarray]) -> tuple[int, bool]:
    numbers = [int(match["layer"] or 0) for key in arrays if (match := _PARAMETER.fullmatch(key))]
    return max(numbers) + 1, any(key.endswith("_reverse") for key in arrays)


def _standard_parameters(
    name: str, own: Mapping[str, np.ndarray], single_cell: bool
) -> tuple[Kind, dict[str, np.ndarray]]:
    """The kind of a module and its checked weights; a single cell's are named as a first layer."""
    foreign = [key for key in own if not _PARAMETER.fullmatch(key)]
    # Cells written by hand often borrow the standard names; a subclass may only add a head.
    if foreign := [key for key in foreign if single_cell or key.startswith(("weight_", "bias_"))]:
        raise UnsupportedError(
            f"It has tensors {foreign[:6]} that PyTorch's own recurrent modules lack, so it may "
            "compute another function. If it does not, pass the module to from_torch."
        )
    suffix = "_l0" if single_cell else ""
    arrays = {key + suffix: as_weights(key, own[key]) for key in own if _PARAMETER.fullmatch(key)}
    kernel, recurrent = arrays["weight_ih_l0"], arrays.get("weight_hh_l0")
    projection = arrays.get("weight_hr_l0")
    widest = recurrent if projection is None else projection
    kind = None
    if widest is not None and kernel.ndim == widest.ndim == 2 and widest.size:
        kind = kind_with(len(kernel) / widest.shape[1])
    if kind is None or widest is None or (projection is not None and kind != "lstm"):
        shapes = {key: array.shape for key, array in list(own.items())[:6]}
        raise UnsupportedError(f"Its weights {shapes} are not those of an LSTM, a GRU or an RNN.")
    layout = buffer_layout(
        kind,
        kernel.shape[1],
        widest.shape[1],
        *_depth_and_directions(arrays),
        projection_features=None if projection is None else len(projection),
    )
    has_bias = any(key.startswith("bias") for key in arrays)
    needed = {key: shape for key, shape in layout if has_bias or key.startswith("weight")}
    check_shapes(name, arrays, needed)
    if extra := sorted(set(arrays) - set(needed)):
        raise UnsupportedError(f"Its tensors {extra} do not fit its other weights.")
    return kind, arrays
