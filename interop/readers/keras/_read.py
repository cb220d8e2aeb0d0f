"""Keras's files: .h5, .weights.h5, and .keras as an archive or as a folder."""

from __future__ import annotations

import re
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from interop._errors import InteropError, damaged
from interop._files import check_file, first_bytes
from interop._hints import Hints
from interop._limits import check_bytes, check_config
from interop._source import Description
from interop.readers.keras._binding import bind_lists, bind_paths, weight_name
from interop.readers.keras._describe import Weights, describe
from interop.readers.keras._found import cells_in_lists, cells_in_paths
from interop.readers.keras._hdf5 import SIGNATURE, Contents, read_hdf5
from interop.readers.keras._json import decode, read_json
from interop.readers.keras._writer import Writer

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_TRAINING_ONLY = re.compile(
    r"(optimizer(_weights)?|_?metrics|_?compiled?_(loss|metrics)|_?loss_tracker)/"
)


def recognises(path: Path) -> bool:
    if path.is_dir():
        return (path / _CONFIG).is_file() and (path / _WEIGHTS).is_file()
    if not path.is_file():
        return False
    start = first_bytes(path)
    if not start.startswith(b"PK"):
        return start.startswith(SIGNATURE)
    try:
        with zipfile.ZipFile(path) as archive:
            return _folder_in(archive) is not None
    except _ARCHIVE_ERRORS:  # Cut short; the first entry's header still says what it was.
        return any(name.encode() in start for name in (_METADATA, _CONFIG))


def read(path: Path, hints: Hints) -> Description:
    if path.is_dir():
        description = _read_folder(path, path, hints)
        assets = [one.relative_to(path).as_posix() for one in path.glob("assets/**/*.*")]
        return _with_assets(description, assets)
    if first_bytes(path).startswith(SIGNATURE):
        return _read_hdf5(path, hints)
    with tempfile.TemporaryDirectory() as folder:
        description = _read_folder(unpack(path, Path(folder)), path, hints)
    with zipfile.ZipFile(path) as archive:
        assets = [name for name in archive.namelist() if re.search(r"(^|/)assets/.*[^/]$", name)]
    return _with_assets(description, assets)


def _with_assets(description: Description, assets: list[str]) -> Description:
    if assets:
        description.notes.append(
            f"These files in it, such as vocabularies, are not read: {assets}."
        )
    return description


def _folder_in(archive: zipfile.ZipFile) -> str | None:
    """Where the model lies in the archive: at the top, unless someone has zipped it again."""
    names = set(archive.namelist())
    folders = [name.removesuffix(_CONFIG) for name in sorted(names) if name.endswith(_CONFIG)]
    return next((folder for folder in folders if folder + _METADATA in names), None)


def unpack(path: Path, destination: Path) -> Path:
    """HDF5 seeks back and forth, which an entry of an archive does slowly, so it is unpacked."""
    try:
        with zipfile.ZipFile(path) as archive:
            folder = _folder_in(archive) or ""
            if folder + _WEIGHTS not in archive.namelist():
                raise InteropError(f"{path} holds no {_WEIGHTS}. Save it with model.save().")
            entries = [archive.getinfo(folder + name) for name in (_CONFIG, _METADATA, _WEIGHTS)]
            check_config(path, entries[0].file_size + entries[1].file_size)
            check_bytes(path, entries[2].file_size)
            unpacked = [Path(archive.extract(entry, destination)) for entry in entries]
            return unpacked[0].parent
    except InteropError:
        raise
    except _ARCHIVE_ERRORS as error:
        raise damaged(f"The .keras archive {path}", error) from error


def _read_folder(folder: Path, origin: Path, hints: Hints) -> Description:
    check_file(folder / _WEIGHTS)
    version = str(read_json(folder / _METADATA, origin).get("keras_version"))
    # Keras Core, numbered 0.1, became Keras 3.
    writer = Writer.named("3.0" if version.startswith("0.") else version)
    contents = read_hdf5(folder / _WEIGHTS, origin, _is_training_only)
    weights = _by_paths(contents, ".keras", writer)
    return _described(weights, read_json(folder / _CONFIG, origin), contents, hints)


def _read_hdf5(path: Path, hints: Hints) -> Description:
    contents = read_hdf5(path, path, _is_training_only)
    root = contents.attributes[""]
    group = "model_weights" if "model_weights" in contents.attributes else ""
    attributes = root | contents.attributes[group]
    config = decode(root["model_config"], path) if "model_config" in root else None
    if "layer_names" in attributes:
        weights = _by_lists(contents, group, attributes, whole=config is not None)
    elif any("/vars/" in f"/{key}" for key in contents.tensors):
        weights = _by_paths(contents, ".weights.h5", None)
    else:
        raise InteropError(
            f"{path} is an HDF5 file, but it holds no Keras weights. "
            "Name a file from Keras's model.save() or model.save_weights()."
        )
    return _described(weights, config, contents, hints)


def _described(
    weights: Weights, config: Mapping[str, Any] | None, contents: Contents, hints: Hints
) -> Description:
    description = describe(weights, config, hints)
    description.skipped = contents.skipped
    return description


def _is_training_only(key: str) -> bool:
    # A layer may be called "optimizer", but then its weights have names and not numbers.
    return bool(_TRAINING_ONLY.match(key)) and (key.startswith("optimizer_w") or "/vars/" in key)


def _by_paths(contents: Contents, container: str, writer: Writer | None) -> Weights:
    return Weights(
        container=container,
        tensors=contents.tensors,
        bind=partial(bind_paths, tensors=contents.tensors),
        cells=list(cells_in_paths(contents.tensors)),
        writer=writer,
        ordered=False,
    )


def _by_lists(
    contents: Contents, group: str, attributes: Mapping[str, Any], whole: bool
) -> Weights:
    prefix = f"{group}/" if group else ""
    tensors = {key.removeprefix(prefix): array for key, array in contents.tensors.items()}
    groups = {
        layer: [
            f"{layer}/{name}"
            for name in contents.attributes.get(prefix + layer, {}).get("weight_names", [])
        ]
        for layer in attributes["layer_names"]
    }
    writer = None
    if "keras_version" in attributes:
        writer = Writer.named(attributes["keras_version"], attributes.get("backend"))
    elif "kernel" not in map(weight_name, tensors):  # Keras 1 put no version beside bare weights.
        writer = Writer.named("1.2.2")
    return Weights(
        container=".h5" if whole else "weights-only .h5",
        tensors=tensors,
        bind=partial(bind_lists, groups=groups),
        cells=list(cells_in_lists(groups)),
        writer=writer,
    )
