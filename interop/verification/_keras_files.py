"""Opens the containers of Keras models for Keras itself to load.

Configs, versions and tensors are read here a second time on purpose: a fault in the reader must
not reach the reference.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from interop.readers.keras._read import unpack
from interop.readers.tensorflow._locate import locate
from interop.readers.tensorflow._objects import keras_metadata
from interop.readers.tensorflow._protos import read_meta_graph
from interop.verification import _stored
from interop.verification._source import Source


@dataclass
class Container:
    """What a file holds.

    Attributes:
        weights: A path whose suffix tells Keras the layout.
        loose: Configs of single layers, which a SavedModel has even for a subclassed model.
    """

    weights: Path
    stored: list[_stored.Stored]
    config: Any = None
    version: str | None = None
    loose: list[Any] = field(default_factory=list)
    backend: str = "tensorflow"


@contextmanager
def opened(source: Source) -> Iterator[Container]:
    with ExitStack() as stack:
        if source.outline.format.startswith("TF2"):
            container = _in_checkpoint(source.path)
        else:
            container = _in_hdf5(source.path, stack)
        if (architecture := source.hints().architecture) is not None:
            container.config = json.loads(architecture.read_bytes())
            container.version = container.config.get("keras_version", container.version)
        yield container


def _in_checkpoint(path: Path) -> Container:
    files = locate(path)
    assert files.prefix is not None
    texts = keras_metadata(files.graph, read_meta_graph(files.graph)) if files.graph else {}
    metadata = {node: json.loads(text) for node, text in texts.items()}
    root = metadata.pop(0, {})
    config = {key: root[key] for key in ("class_name", "config") if key in root}
    loose = [entry for entry in metadata.values() if "config" in entry]
    stored = _stored.in_checkpoint(files.prefix)
    return Container(files.prefix, stored, config, root.get("keras_version"), loose)


def _in_hdf5(path: Path, stack: ExitStack) -> Container:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    config = version = None
    if not h5py.is_hdf5(path):
        folder = path if path.is_dir() else unpack(path, scratch)
        config = json.loads((folder / "config.json").read_bytes())
        version = json.loads((folder / "metadata.json").read_bytes())["keras_version"]
        path = folder / "model.weights.h5"
    with h5py.File(path, "r", locking=False) as file:
        attributes = {**file.attrs, **file.get("model_weights", file).attrs}
    if "model_config" in attributes:
        config = json.loads(attributes["model_config"])
    if isinstance(written := attributes.get("keras_version", version), bytes):
        written = written.decode()
    backend = str(attributes.get("backend", "tensorflow"))
    by_lists = any(name.startswith("layer_names") for name in attributes)
    link = scratch / ("source.h5" if by_lists else "source.weights.h5")
    link.symlink_to(path.absolute())
    return Container(link, _stored.in_hdf5(path), config, written, backend=backend)
