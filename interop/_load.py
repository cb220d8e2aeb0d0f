"""Tells a file's format from its content and hands it to that format's reader."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from interop import _native as native
from interop._errors import InteropError
from interop._files import as_path, check_file, first_bytes
from interop._hints import Hints
from interop._source import Description

if TYPE_CHECKING:
    from interop.model import Model

# In the order of trying. Each has `recognises(path)` and `read(path, hints)`.
_READERS = ("keras", "torch", "tensorflow", "onnx")

# What a file that no reader takes may be, by how it starts, and what to do about it.
_OTHER_CONTENT = {
    (b"{",): "JSON. If it is a Keras architecture, name the weights and pass it as architecture=",
    (b"<",): "a web page or XML, as from a download that failed. Download the raw file",
    (b"PK",): "a zip archive without a Keras or PyTorch model at its top. Unpack it first",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ"): "compressed. Unpack it first",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a Python pickle, which is never run. Save the model in its framework's own format"
    ),
}


def load(
    path: str | os.PathLike[str],
    *,
    architecture: str | os.PathLike[str] | None = None,
    assume_defaults: bool = False,
    values: Mapping[str, Any] | None = None,
) -> Model:
    """Loads a trained model, in eval mode. The format is told from the content; no code is run.

    Where the file does not record something that changes the result, this raises
    `UnrecordedError` and names it, until one of the three options settles it.

    Args:
        path: A file, a folder, or a checkpoint's prefix.
        architecture: For a file of weights: the JSON from Keras's `to_json`, or a TensorFlow graph.
        assume_defaults: Take the writer's defaults, and list them in `model.assumptions`.
        values: Options by name (`"activation"`), or for one layer (`"lstm_1.activation"`).
    """
    hints = Hints.of(architecture, values, assume_defaults)
    if native.recognises(path := as_path(path, "path")):
        return native.load(path, hints)
    description = read(path, hints)
    from interop.model import Model

    return Model(description)


def read(path: str | os.PathLike[str], hints: Hints | None = None) -> Description:
    """Everything in a file as plain data. Only jaxrnn's own files need JAX for that."""
    path, hints = as_path(path, "path"), hints or Hints()
    if path.exists() and not path.is_dir():
        check_file(path)
    if native.recognises(path):
        description = native.load(path, hints).describe()
    else:
        description = _reader_of(path).read(path, hints)
    description.check_recurrent(str(path))
    description.assumptions += hints.settle()
    return description


def _reader_of(path: Path) -> Any:
    readers = (import_module(f"interop.readers.{name}") for name in _READERS)
    return next((reader for reader in readers if reader.recognises(path)), None) or _refuse(path)


def _refuse(path: Path) -> NoReturn:
    if path.is_dir():
        raise InteropError(
            f"The folder {path} holds no SavedModel, checkpoint or unpacked .keras model. "
            "Name the model's own file or folder."
        )
    check_file(path)
    start = first_bytes(path).removeprefix(b"\xef\xbb\xbf").lstrip()
    for beginnings, what in _OTHER_CONTENT.items():
        if start.startswith(beginnings):
            raise InteropError(f"{path} is {what}.")
    raise InteropError(
        f"{path} is not a Keras, TensorFlow, PyTorch, ONNX or jaxrnn model, whatever its name "
        "says. Check that it is the right file and that it is complete."
    )
