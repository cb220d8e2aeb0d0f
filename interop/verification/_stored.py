"""A file's tensors exactly as they are stored, read again so that a fault in a reader shows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from interop._extras import require

_KERAS_ORDER = {"kernel": "0", "recurrent_kernel": "1", "bias": "2"}


class Stored(NamedTuple):
    key: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def in_hdf5(path: Path) -> list[Stored]:
    """In the order in which Keras assigns them."""

    def read(key: str) -> np.ndarray:
        with h5py.File(path, "r", locking=False) as file:
            return file[key][()]

    with h5py.File(path, "r", locking=False) as file:
        group = file.get("model_weights", file)
        if any(name.startswith("layer_names") for name in group.attrs):
            layers = [group[name] for name in _names(group, "layer_names")]
            found = [layer[name] for layer in layers for name in _names(layer, "weight_names")]
        else:
            keys: list[str] = []
            file.visit(keys.append)
            found = [file[key] for key in sorted(keys, key=_in_order)]
        datasets = [one for one in found if isinstance(one, h5py.Dataset)]
        return [Stored(one.name, one.shape, partial(read, one.name)) for one in datasets]


def in_checkpoint(prefix: Path) -> list[Stored]:
    reader = require("tensorflow", "Verifying").compat.v1.train.NewCheckpointReader(str(prefix))
    shapes = reader.get_variable_to_shape_map()
    return [
        Stored(key, tuple(shapes[key]), partial(reader.get_tensor, key))
        for key in sorted(shapes, key=_in_order)
        if ".OPTIMIZER_SLOT" not in key
    ]


def holds_values_of(stored: Stored, array: np.ndarray) -> bool:
    """Whether these have the same quantiles, which no order of gates or elements can change."""
    if stored.shape != array.shape:
        return False
    ours, theirs = (
        np.sort(one, axis=None)[:: 1 + one.size // 4096].copy() for one in (array, stored.read())
    )
    return theirs.dtype.kind == "f" and np.allclose(ours, theirs, rtol=1e-6, atol=1e-6)


def _names(group: Any, attribute: str) -> Iterator[str]:
    """A long list is stored in numbered parts."""
    parts = sorted((key for key in group.attrs if key.startswith(attribute)), key=_in_order)
    for name in (name for part in parts for name in group.attrs[part]):
        yield name.decode() if isinstance(name, bytes) else name


def _in_order(key: str) -> str:
    named = "/".join(_KERAS_ORDER.get(part, part) for part in key.split("/"))
    return re.sub(r"\d+", lambda number: number[0].zfill(12), named)
