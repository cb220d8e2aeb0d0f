"""Finds recurrent layers in weights that come without an architecture."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from interop._description import AnyCell, Bidirectional, Cell, Kind, Layer, MultiCell, Recurrent
from interop._errors import InteropError, UnsupportedError
from interop._source import Description, Hints
from interop.readers.keras._assemble import unused_name
from interop.readers.keras._binding import weight_name
from interop.readers.keras._cells import KERAS1_GATES, fuse_gates, has_cudnn_layout, keras_cell
from interop.readers.keras._config import activation_name
from interop.readers.keras._recurrent import MERGE_MODES
from interop.readers.keras._writer import Writer

_KINDS_BY_GATES: dict[int, Kind] = {1: "simple", 3: "gru", 4: "lstm"}
CELL_WEIGHTS = ("kernel", "recurrent_kernel", "bias")


class FoundCell(NamedTuple):
    """The tensors that one cell holds.

    Attributes:
        layer: The name of the layer that it is part of.
        keys: Kernel, recurrent kernel and bias, or Keras 1's three for each gate.
        others: Its further tensors, which show that it is not one of Keras's own cells.
    """

    layer: str
    keys: Sequence[str]
    backward: bool = False
    others: Sequence[str] = ()


def cells_in_lists(groups: Mapping[str, list[str]]) -> Iterator[FoundCell]:
    """In the .h5 layout of Keras 1 and 2, where the weights' names tell them."""
    for group, keys in groups.items():
        scopes: dict[str, list[str]] = defaultdict(list)
        for key in keys:
            scopes[key.rpartition("/")[0]].append(key)
        for scope, members in scopes.items():
            cells = list(_cells_of_scope(members))
            in_cells = {key for cell in cells for key in cell}
            others = [key for key in members if key not in in_cells]
            for cell in cells:
                if scope != group:
                    yield _in_scope(scope, cell, others, keys)
                else:  # Keras 1 has no scopes: a weight's name begins with its layer's.
                    yield _in_scope(re.sub(r"_W(_[iz])?(:0)?$", "", cell[0]), cell, [], keys)


def _in_scope(scope: str, cell: list[str], others: list[str], keys: list[str]) -> FoundCell:
    """Names the cell's layer after its group, and after its scope too within a nested model."""
    group, *parts = scope.split("/")
    sides = [part for part in parts if part.startswith(("forward_", "backward_"))]
    parts = parts[: parts.index(sides[0])] if sides else parts
    parts = [part for part in parts if not re.search(r"_cells?(_\d+)?$", part)]
    outermost = re.escape("/".join([group, *parts[:1]]))
    alone = all(re.match(rf"{outermost}(/|_[WUb])", key) for key in keys)
    nested = parts and parts[-1] != group and (len(parts) > 1 or not alone)
    backward = bool(sides) and sides[0].startswith("backward_")
    return FoundCell(f"{group}/{parts[-1]}" if nested else group, cell, backward, others)


def _cells_of_scope(keys: list[str]) -> Iterator[list[str]]:
    names = [weight_name(key) for key in keys]
    for start, name in enumerate(names):
        if names[start : start + 2] == list(CELL_WEIGHTS[:2]):
            yield keys[start : start + 2 + (names[start + 2 : start + 3] == ["bias"])]
        elif first := re.fullmatch(r"(.+)_W(_[iz])?", name):  # Keras 1.
            gates = {"_i": KERAS1_GATES["lstm"], "_z": KERAS1_GATES["gru"]}.get(first[2], [""])
            wanted = [f"{first[1]}_{w}_{gate}".rstrip("_") for gate in gates for w in "WUb"]
            if names[start : start + len(wanted)] == wanted:
                yield keys[start : start + len(wanted)]


def cells_in_paths(tensors: Mapping[str, np.ndarray]) -> Iterator[FoundCell]:
    """In the layout of .keras and .weights.h5, where weights are numbered and cells named so."""
    weights: dict[str, list[str]] = defaultdict(list)
    deeper: dict[str, list[str]] = defaultdict(list)
    for key in sorted(tensors, key=_numerically):
        owner = key.rpartition("/vars/")[0]
        weights[owner].append(key)
        parts = owner.split("/")
        for length in range(1, len(parts)) if "seed_generator" not in key else ():
            deeper["/".join(parts[:length])].append(key)
    for owner, keys in weights.items():
        if "cell" in owner.rpartition("/")[2] and len(keys) > 1:
            yield cell_at(owner.split("/"), keys[:3], keys[3:] + deeper[owner])


def _numerically(key: str) -> list[str]:
    """Sorts lstm_cell_2 ahead of lstm_cell_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


def cell_at(path: list[str], keys: Sequence[str], others: Sequence[str]) -> FoundCell:
    """The cell that a path of attributes leads to."""
    inner = ("cell", "forward_layer", "backward_layer")
    layer = path[: next((i for i, part in enumerate(path) if i and part in inner), len(path))]
    parts = [part for part in layer if part not in ("layers", "_layer_checkpoint_dependencies")]
    return FoundCell("/".join(parts), keys, "backward_layer" in path, others)


def add_found_layers(
    description: Description,
    found: Sequence[FoundCell],
    names: Mapping[str, str],
    writer: Writer | None,
    hints: Hints,
    *,
    ordered: bool = True,
) -> None:
    """Makes layers from the tensors of `description`, which `names` gives by their keys.

    Args:
        ordered: False where the cells of a stack are numbered class by class, which loses the
            order of a mixed one.
    """
    by_layer: dict[str, list[FoundCell]] = defaultdict(list)
    for cell in found:
        if all(key in names for key in cell.keys):
            by_layer[cell.layer].append(cell)
    for name, cells in by_layer.items():
        arrays = [[description.tensors[names[key]] for key in cell.keys] for cell in cells]
        title = unused_name(name, description.layers)
        try:
            layer = _Inference(title, writer, hints).layer(cells, arrays, ordered)
        except UnsupportedError as reason:
            description.refused[title] = str(reason)
            continue
        description.layers[title] = layer
        if description.graph is None:  # Otherwise they are also an unrunnable layer's weights.
            for key in (key for cell in cells for key in cell.keys):
                description.tensors.pop(names[key], None)


class _Inference:
    """One layer, with what its weights leave open asked of the user once."""

    def __init__(self, name: str, writer: Writer | None, hints: Hints) -> None:
        self._name, self._writer, self._hints = name, writer, hints
        self._answers: dict[str, Any] = {}

    def layer(self, cells: list[FoundCell], arrays: list[list[np.ndarray]], ordered: bool) -> Layer:
        if others := [key for cell in cells for key in cell.others]:
            raise UnsupportedError(f"it is a custom cell, which also has the weight {others[0]}")
        shaped = [_shaped(own) for own in arrays]
        sides = [
            [own for cell, own in zip(cells, shaped, strict=True) if cell.backward == backward]
            for backward in (False, True)
        ]
        if not sides[0] or any(not _is_chain(side, ordered) for side in sides):
            raise UnsupportedError("the weights do not show how its cells are arranged")
        if not sides[1]:
            return Recurrent(self._stack(sides[0]), reverse=self._flag("go_backwards", False))
        forward, backward = map(self._stack, sides)
        mode = self._ask("merge_mode", "concat")
        if mode not in list(MERGE_MODES):
            raise InteropError(f"merge_mode is {mode!r}. Choose from {list(MERGE_MODES)}.")
        return Bidirectional(forward, backward, merge=MERGE_MODES[mode])

    def _stack(self, side: list[tuple[Kind, list[np.ndarray]]]) -> AnyCell:
        cells = [self._cell(kind, *arrays) for kind, arrays in side]
        return cells[0] if len(cells) == 1 else MultiCell(tuple(cells))

    def _cell(
        self, kind: Kind, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray | None = None
    ) -> Cell:
        options: dict[str, Any] = {}
        writer = self._writer
        if not has_cudnn_layout(kind, kernel, bias):  # cuDNN's activations are fixed.
            options["activation_fn"] = self._activation("activation", "tanh")
            if kind != "simple":
                default = "sigmoid" if writer is None else writer.default_gate
                options["gate_fn"] = self._activation("recurrent_activation", default)
            if kind == "gru" and bias is not None:
                options["reset_after"] = bias.ndim == 2
            elif kind == "gru":
                default_after = writer is None or writer.default_reset_after
                options["reset_after"] = self._flag("reset_after", default_after)
        return keras_cell(kind, kernel, recurrent, bias, **options)

    def _ask(self, option: str, default: Any) -> Any:
        if option not in self._answers:
            self._answers[option] = self._hints.ask(self._name, option, default)
        return self._answers[option]

    def _flag(self, option: str, default: bool) -> bool:
        if (value := self._ask(option, default)) not in (True, False):
            raise InteropError(f"{option} is {value!r}. Give True or False.")
        return bool(value)

    def _activation(self, option: str, default: str) -> str:
        value = self._ask(option, default)
        try:
            return activation_name(value, self._writer)
        except UnsupportedError as reason:
            raise InteropError(f"{self._name!r} cannot be loaded: {reason}.") from reason


def _shaped(arrays: list[np.ndarray]) -> tuple[Kind, list[np.ndarray]]:
    """The kind of cell, which the recurrent kernel's shape tells, and its two or three arrays."""
    if len(arrays) > 3:
        arrays = fuse_gates("lstm" if len(arrays) == 12 else "gru", arrays)
    kernel, recurrent, *bias = arrays
    if kernel.ndim == recurrent.ndim == 2 and kernel.shape[1] == recurrent.shape[1]:
        units, width = recurrent.shape
        for gates, kind in _KINDS_BY_GATES.items():
            biases = [(width,), *[(2 * width,)] * (gates > 1), *[(2, width)] * (kind == "gru")]
            if width == gates * units and all(one.shape in biases for one in bias):
                return kind, arrays
    shapes = ", ".join(str(array.shape) for array in arrays)
    raise UnsupportedError(f"no SimpleRNN, LSTM or GRU has weights of the shapes {shapes}")


def _is_chain(side: list[tuple[Kind, list[np.ndarray]]], ordered: bool) -> bool:
    """Whether these cells, in this order, can only be a stack."""
    if not ordered and len({kind for kind, _ in side}) > 1:
        return False
    return all(lower[1].shape[0] == upper[0].shape[0] for (_, lower), (_, upper) in pairwise(side))
