"""Finds the tensors of recurrent cells by their names, in each of Keras's layouts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from interop.readers.keras._binding import weight_name
from interop.readers.keras._cells import KERAS1_GATES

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
