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
    Kind,
    Layer,
    MultiCell,
    Recurrent,
    Residual,
    Stack,
)
from interop._errors import UnsupportedError
from interop._source import Description, Hints
from interop.readers._cells import unused_name
from interop.readers.tensorflow._named_cells import CELL_SCOPES, Options, named_cell, widths

_CELL = re.compile(rf"(?P<path>(?:.*/)?)(?P<cell>{'|'.join(CELL_SCOPES)})(_\d+)?/", re.DOTALL)
_PATH = re.compile(
    r"(?P<base>.*?)"
    r"(?:cell_(?P<level>\d+)/bidirectional_rnn/)?"
    r"(?:(?:(?<![^/])|(?<=BiRNN_))(?P<direction>fw|bw|FW|BW)/(?:rnn/|RNN/)?)?"
    r"(?P<depths>(?:(?:multi_rnn_cell|MultiRNNCell)/[cC]ell_?\d+/)*)",
    re.DOTALL,
)
_INNER_SCOPE = re.compile(r"(?i).*cell(_?\d+)?|gates|candidate|while|read|.*ReadVariableOp(_\d+)?")
_DIRECTION = re.compile(r"(?i)(/|_|^)(fw|bw|(forward|backward)_\w+)$")
_NEEDS_GRAPH = "Pass its graph (.meta, .pb or .pbtxt) as architecture=, which shows what it does."


class _Address(NamedTuple):
    """Where a cell stands in its layer."""

    level: int
    direction: str
    depths: tuple[int, ...]


def standard_cell(name: str) -> tuple[str, Kind] | None:
    """The scope and the kind of the TensorFlow cell that a variable of this name belongs to."""
    match = _CELL.match(name)
    if match is None or (match["path"][-1:] not in ("", "/")):
        return None
    return match[0], CELL_SCOPES[match["cell"]]


def is_cell_variable(name: str) -> bool:
    """Whether the name suggests any cell, custom ones too."""
    return bool(re.search(r"(?i)cell(_?\d+)?/|recurrent_kernel", name))


def layer_scope(name: str, *, paired: bool = False) -> str:
    """The name for the layer that has this variable: its scope, up to that of the cell."""
    parts = re.sub(r"/part_\d+$", "", name).split("/")[:-1]
    cut = next((at for at, part in enumerate(parts) if _INNER_SCOPE.fullmatch(part)), len(parts))
    scope = "/".join(parts[: max(cut, 1)])
    return (_DIRECTION.sub("", scope) if paired else scope) or "rnn"


def add_named_layers(description: Description, candidates: list[str], hints: Hints) -> None:
    """Moves the cells among the `candidates` from the description's tensors to its layers."""
    tensors = description.tensors
    # A moving average or an unknown optimiser's slot is named after its variable.
    keys = [key for key in candidates if key.rpartition("/")[0] not in tensors]
    cells: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    unknown = []
    for key in keys:
        if found := standard_cell(key):
            cells[found[0]][key.removeprefix(found[0])] = tensors[key]
        elif is_cell_variable(key) or key.endswith("opaque_kernel"):
            unknown.append(key)

    layers: dict[str, dict[_Address, str]] = defaultdict(dict)
    for scope in sorted(cells):
        base, address = _address(scope)
        # Cells that merely share a scope are separate layers.
        layers[scope[:-1] if address in layers[base] else base][address] = scope
    for base, scopes in layers.items():
        name = unused_name(base, description.layers)
        own = [
            key
            for key in unknown
            if layer_scope(key, paired=True) == base and is_cell_variable(key)
        ]
        try:
            if own:
                raise UnsupportedError(
                    f"It has variables {own[:4]} of an unknown cell. {_NEEDS_GRAPH}"
                )
            options = Options(name, hints)
            description.layers[name] = _layer(
                {at: (scope, cells[scope]) for at, scope in scopes.items()}, options
            )
        except UnsupportedError as error:
            description.refused[name] = str(error)
        else:
            for scope in scopes.values():
                for key in cells[scope]:
                    del tensors[scope + key]
    for key in unknown:
        _refuse_unknown(description, key)


def _refuse_unknown(description: Description, key: str) -> None:
    name = layer_scope(key, paired=True)
    if key.endswith("opaque_kernel"):
        if not any(layer.startswith(name) for layer in description.layers):
            description.refused[name] = (
                f"{key} is cuDNN's buffer, which does not record its sizes. Read it with "
                "tf.train.load_variable and pass it to interop.from_cudnn."
            )
    elif name not in description.layers:
        reason = f"{key} does not belong to one of TensorFlow's own cells. {_NEEDS_GRAPH}"
        description.refused.setdefault(name, reason)


def _address(scope: str) -> tuple[str, _Address]:
    path = scope[:-1].rpartition("/")[0]
    match = _PATH.fullmatch(f"{path}/" if path else "")
    assert match is not None  # Every group but the first is optional.
    depths = tuple(map(int, re.findall(r"\d+", match["depths"])))
    address = _Address(int(match["level"] or 0), (match["direction"] or "").lower(), depths)
    return match["base"].rstrip("/_") or ("rnn" if path else scope[:-1]), address


_Variables = tuple[str, Mapping[str, np.ndarray]]  # A cell's scope, and its arrays by name.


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
        sizes = [widths(cell) for cell in built.values()]
        if len({inputs for inputs, _ in sizes} | {width or sizes[0][0]}) > 1:
            raise UnsupportedError(f"The widths of its cells do not fit together. {_NEEDS_GRAPH}")
        width = sum(outputs for _, outputs in sizes)
        if "bw" in built:
            layers.append(Bidirectional(built["fw"], built["bw"]))
        else:
            layers.append(Recurrent(*built.values()))  # type: ignore[arg-type]
    return layers[0] if len(layers) == 1 else Stack(tuple(layers))


def _tower(cells: Mapping[tuple[int, ...], _Variables], options: Options) -> AnyCell:
    if () in cells:
        if len(cells) > 1:
            raise UnsupportedError(f"It has a cell both in and beside a stack. {_NEEDS_GRAPH}")
        scope, arrays = cells[()]
        match = _CELL.match(scope)
        assert match is not None
        cell = named_cell(match["cell"], scope, arrays, options)
        # cuDNN has no residuals, so its cells have one only if the user says so.
        wraps = options.given("residual") or not match["cell"].startswith("cudnn")
        same_width = len(set(widths(cell))) == 1
        return Residual(cell) if same_width and wraps and options.flag("residual", False) else cell
    stack = [
        _tower({at[1:]: cells[at] for at in cells if at[0] == depth}, options)
        for depth in _consecutive({at[0] for at in cells})
    ]
    sizes = [widths(cell) for cell in stack]
    if any(below[1] != above[0] for below, above in pairwise(sizes)):
        raise UnsupportedError(f"The widths of its stacked cells do not fit. {_NEEDS_GRAPH}")
    scope = next(iter(cells.values()))[0]
    if len(stack) == 1 and sizes[0][0] == sizes[0][1] and "cudnn_compatible" not in scope:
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
