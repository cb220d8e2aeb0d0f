"""Reads TF1 cells from the names of their variables, for checkpoints that come without a graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from interop._description import (
    AnyCell,
    Bidirectional,
    Layer,
    MultiCell,
    Recurrent,
    Residual,
    Stack,
)
from interop._errors import UnsupportedError
from interop._hints import Hints
from interop._names import unused_name
from interop._parts import in_features, state_widths
from interop._source import Description
from interop.readers.tensorflow._named_cells import named_cell
from interop.readers.tensorflow._options import Options
from interop.readers.tensorflow._scopes import (
    CELL,
    CELL_SCOPES,
    FUSED_CELLS,
    is_cell_variable,
    layer_scope,
)

_PATH = re.compile(
    r"(?P<base>.*?)"
    r"(?:(?<![^/])cell_(?P<level>\d+)/(?:bidirectional_rnn/)?(?=[fb]w/))?"
    r"(?:(?:(?<![^/])|(?<=BiRNN_))(?P<direction>fw|bw|FW|BW)/(?:rnn/|RNN/)?)?"
    r"(?P<depths>(?:(?:multi_rnn_cell|MultiRNNCell)/[cC]ell_?\d+/)*)",
    re.DOTALL,
)
# The scopes and variables of tf.contrib's wrappers that have weights of their own.
_WRAPPER = re.compile(r"(?i)(attention(_?cell)?|put_?projection|embedding)_?wrapper|/carry_[wb]$")
CUDNN_BUFFER = (
    "Its weights are only in cuDNN's buffer, which does not record its sizes. Fetch that tensor "
    "with TensorFlow and pass it to interop.from_cudnn."
)
_NEEDS_GRAPH = "Pass its graph (.meta, .pb or .pbtxt) as architecture=, which shows what it does."


class _Variables(NamedTuple):
    """Of one cell; `arrays` are named from `scope` on."""

    scope: str
    cell_class: str
    arrays: dict[str, np.ndarray]


class _Address(NamedTuple):
    """Where a cell stands in its layer."""

    level: int
    direction: str
    depths: tuple[int, ...]


def add_named_layers(description: Description, candidates: list[str], hints: Hints) -> None:
    """Moves the cells among the `candidates` from the description's tensors to its layers."""
    tensors = description.tensors
    # A moving average or an unknown optimiser's slot is named after its variable.
    keys = [key for key in candidates if key.rpartition("/")[0] not in tensors]
    cells, others = _group_by_cell({key: tensors[key] for key in keys}, hints)
    unknown = [key for key in others if is_cell_variable(key)]
    wrappers = [key for key in keys if _WRAPPER.search(key)]

    layers: dict[str, dict[_Address, _Variables]] = defaultdict(dict)
    for cell in cells:
        base, address = _address(cell.scope)
        # Cells that merely share a scope are separate layers.
        layers[cell.scope[:-1] if address in layers[base] else base][address] = cell
    for base, own in layers.items():
        name = unused_name(base, description.layers)
        options = Options(name, hints)
        around = [key for key in wrappers if key.startswith(f"{base}/")]
        if strangers := [key for key in unknown if layer_scope(key, paired=True) == base]:
            reason = f"It has variables {strangers[:4]} of an unknown cell. {_NEEDS_GRAPH}"
            description.refused[name] = reason
        elif around and not options.cells_only():
            reason = f"It is inside a wrapper that jaxrnn lacks ({around[0]})."
            description.refused[name] = f"{reason} {options.cells_only_remedy()}"
        else:
            try:
                description.layers[name] = _layer(own, options)
            except UnsupportedError as error:
                description.refused[name] = str(error)
                continue
            for key in (cell.scope + key for cell in own.values() for key in cell.arrays):
                del tensors[key]
    for key in unknown + [key for key in others if key.endswith("opaque_kernel")]:
        _refuse_unknown(description, key)


def _group_by_cell(
    tensors: Mapping[str, np.ndarray], hints: Hints
) -> tuple[list[_Variables], list[str]]:
    """The variables of each cell whose class its scope or the user gives, and the other keys."""
    named = [key.removesuffix(".class") for key in hints.values if key.endswith(".class")]
    cells: dict[str, _Variables] = {}
    others = []
    for key in sorted(tensors):
        given = next((f"{scope}/" for scope in named if key.startswith(f"{scope}/")), None)
        match = CELL.match(key)
        scope = given or (match and match[0])
        if not scope:
            others.append(key)
            continue
        if scope not in cells:
            usual = match["cell"] if match and not given else None
            cell_class = usual or hints.choice(scope[:-1], "class", None, CELL_SCOPES)
            cells[scope] = _Variables(scope, cell_class, {})
        cells[scope].arrays[key.removeprefix(scope)] = tensors[key]
    return list(cells.values()), others


def _refuse_unknown(description: Description, key: str) -> None:
    name = layer_scope(key, paired=True)
    if key.endswith("opaque_kernel"):
        if not any(layer.startswith(name) for layer in description.layers):
            description.refused[name] = CUDNN_BUFFER
    elif name not in description.layers:
        reason = (
            f"{key} does not belong to one of TensorFlow's own cells. {_NEEDS_GRAPH} If it is one "
            "under another name, say so, as in values={'<its scope>.class': 'LSTMCell'}."
        )
        description.refused.setdefault(name, reason)


def _address(scope: str) -> tuple[str, _Address]:
    path = scope[:-1].rpartition("/")[0]
    match = _PATH.fullmatch(f"{path}/" if path else "")
    assert match is not None  # Every group but the first is optional.
    depths = tuple(map(int, re.findall(r"\d+", match["depths"])))
    address = _Address(int(match["level"] or 0), (match["direction"] or "").lower(), depths)
    return match["base"].rstrip("/_") or ("rnn" if path else scope[:-1]), address


def _layer(cells: Mapping[_Address, _Variables], options: Options) -> Layer:
    layers: list[Layer] = []
    width = None
    for level in _consecutive({address.level for address in cells}):
        towers: dict[str, dict[tuple[int, ...], _Variables]] = defaultdict(dict)
        for address, variables in cells.items():
            if address.level == level:
                towers[address.direction][address.depths] = variables
        if set(towers) not in ({""}, {"fw"}, {"fw", "bw"}):
            raise UnsupportedError(
                f"Its directions {sorted(towers)} do not pair up. {_NEEDS_GRAPH}"
            )
        built = {direction: _tower(tower, options) for direction, tower in towers.items()}
        # One cell given for both directions leaves variables for the first alone.
        if set(built) == {"fw"} and options.flag("shared_directions", True):
            built["bw"] = built["fw"]
        sizes = [_widths(cell) for cell in built.values()]
        if len({inputs for inputs, _ in sizes} | {width or sizes[0][0]}) > 1:
            raise UnsupportedError(f"The widths of its cells do not fit together. {_NEEDS_GRAPH}")
        width = sum(outputs for _, outputs in sizes)
        if "bw" in built:
            layers.append(Bidirectional(built["fw"], built["bw"]))
        else:
            # TimeReversedFusedRNN wraps a fused cell and leaves no trace in the names.
            fused = any(variables.cell_class in FUSED_CELLS for variables in cells.values())
            reverse = fused and options.flag("reverse", False)
            layers.append(Recurrent(next(iter(built.values())), reverse, keep_order=reverse))
    return layers[0] if len(layers) == 1 else Stack(tuple(layers))


def _tower(cells: Mapping[tuple[int, ...], _Variables], options: Options) -> AnyCell:
    if () in cells:
        if len(cells) > 1:
            raise UnsupportedError(f"It has a cell both in and beside a stack. {_NEEDS_GRAPH}")
        scope, cell_class, arrays = cells[()]
        cell = named_cell(cell_class, scope, arrays, options)
        # cuDNN has no residuals, so its cells have one only if the user says so.
        wraps = options.given("residual") or not cell_class.startswith("cudnn")
        same_width = len(set(_widths(cell))) == 1
        return Residual(cell) if same_width and wraps and options.flag("residual", False) else cell
    stack = [
        _tower({at[1:]: cells[at] for at in cells if at[0] == depth}, options)
        for depth in _consecutive({at[0] for at in cells})
    ]
    sizes = [_widths(cell) for cell in stack]
    if any(below[1] != above[0] for below, above in pairwise(sizes)):
        raise UnsupportedError(f"The widths of its stacked cells do not fit. {_NEEDS_GRAPH}")
    cudnn = next(iter(cells.values())).cell_class.startswith("cudnn")
    if len(stack) == 1 and sizes[0][0] == sizes[0][1] and not cudnn:
        # MultiRNNCell([cell] * n) leaves the variables of the first cell alone.
        stack *= options.count("num_layers", 1)
    return stack[0] if len(stack) == 1 else MultiCell(tuple(stack))


def _consecutive(numbers: set[int]) -> range:
    if numbers != set(range(len(numbers))):
        raise UnsupportedError(
            f"Only its cells {sorted(numbers)} have variables; others share them or are missing. "
            + _NEEDS_GRAPH
        )
    return range(len(numbers))


def _widths(cell: AnyCell) -> tuple[int, int]:
    """Of the input and of the output."""
    return in_features(cell), state_widths(cell)[-1]
