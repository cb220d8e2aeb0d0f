"""Reads the contents of an HDF5 file, and nothing that lies outside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from interop._errors import InteropError, damaged
from interop._limits import MAX_ENTRIES, check_entries, check_tensors

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ATTRIBUTES = ("model_config", "keras_version", "backend", "layer_names", "weight_names")


@dataclass
class Contents:
    """Datasets by path, and Keras's attributes by the path of their group ("" for the root)."""

    tensors: dict[str, np.ndarray]
    attributes: dict[str, dict[str, Any]]
    skipped: list[str]


def read_hdf5(path: Path, origin: object, skip: Callable[[str], bool]) -> Contents:
    """Reads every dataset but those whose paths `skip` selects. Messages speak of `origin`."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            objects = dict(_walk(file, origin))
            datasets = {key: one for key, one in objects.items() if isinstance(one, h5py.Dataset)}
            skipped = [key for key in datasets if skip(key)]
            wanted = {key: dataset for key, dataset in datasets.items() if not skip(key)}
            check_tensors(str(origin), [(d.shape or (), d.dtype.itemsize) for d in wanted.values()])
            for key, dataset in wanted.items():
                _check_storage(dataset, key, origin)
            return Contents(
                {key: _array(dataset) for key, dataset in wanted.items()},
                {
                    key: _attributes(one.attrs)
                    for key, one in objects.items()
                    if key not in datasets
                },
                skipped,
            )
    except InteropError:
        raise
    except (OSError, KeyError, RuntimeError, SystemError, TypeError, ValueError) as error:
        raise damaged(f"The HDF5 file {origin}", error) from error


def _walk(file: h5py.File, origin: object) -> Iterator[tuple[str, Any]]:
    links: list[tuple[str, Any]] = []

    def collect(name: str, link: Any) -> bool | None:
        links.append((name, link))
        return len(links) > MAX_ENTRIES or None  # Any value but None ends the visit.

    file.visititems_links(collect)
    check_entries(str(origin), len(links))
    yield "", file
    for name, link in links:
        if not isinstance(link, h5py.HardLink):
            raise InteropError(
                f"{origin} has a link at {name!r}, which may lead out of the file and is never "
                "followed. Keras writes no links: save the model again with Keras."
            )
        # Keras 2.13 to 3.0 joined names with a backslash on Windows.
        yield name.replace("\\", "/"), file[name]


def _check_storage(dataset: h5py.Dataset, key: str, origin: object) -> None:
    if dataset.external or dataset.is_virtual:
        raise InteropError(
            f"{origin} keeps {key!r} in another file, which is never opened. "
            "Keras stores weights in the file itself: save the model again with Keras."
        )
    stored, declared = dataset.id.get_storage_size(), dataset.nbytes if dataset.shape else 0
    # Deflate cannot compress by more than 1032 to 1, so the rest was never written.
    if declared > stored * (1032 if dataset.compression else 1):
        raise InteropError(
            f"{origin} declares {declared:,} bytes for {key!r} and holds {stored:,}. "
            "It is incomplete: download or save it again."
        )


def _array(dataset: h5py.Dataset) -> np.ndarray:
    array = np.asarray(dataset[()])
    if array.dtype == "V2":  # HDF5 has no bfloat16, so Keras stores the bare bytes.
        import ml_dtypes  # Slower to import than most files are to read.

        return array.view(ml_dtypes.bfloat16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: _text(attributes[name]) for name in _ATTRIBUTES if name in attributes}
    for name in ("layer_names", "weight_names"):  # A long list is split into numbered parts.
        parts = list(takewhile(attributes.__contains__, (f"{name}{i}" for i in count())))
        if parts:
            found[name] = [item for part in parts for item in _text(attributes[part])]
    return found


def _text(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _text(value.tolist())
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode() if isinstance(value, bytes) else str(value)
