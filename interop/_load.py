"""Tells a file's format from its content and hands it to that format's reader."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from interop._description import Layer
from interop._errors import InteropError, UnsupportedError
from interop._files import check_file, first_bytes
from interop._source import Description, Hints
from interop.readers import keras, native

if TYPE_CHECKING:
    from interop.model import Model

# In the order of trying. Each has `recognises(path)` and `read(path, hints)`.
_READERS = ("native", "keras", "torch", "tensorflow", "onnx")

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
    hints = Hints(
        architecture=None if architecture is None else _as_path(architecture, "architecture"),
        values=values or {},
        assume_defaults=assume_defaults,
    )
    if native.recognises(path := _as_path(path, "path")):
        return native.read_model(path, hints)
    description = read(path, hints)
    from interop.model import Model

    return Model(description)


def read(path: str | os.PathLike[str], hints: Hints | None = None) -> Description:
    """Everything in a file as plain data. Only jaxrnn's own files need JAX for that."""
    path, hints = _as_path(path, "path"), hints or Hints()
    if path.exists() and not path.is_dir():
        check_file(path)
    readers = (import_module(f"interop.readers.{name}") for name in _READERS)
    reader = next((reader for reader in readers if reader.recognises(path)), None)
    if reader is None:
        _refuse(path)
    description: Description = reader.read(path, hints)
    _check_recurrent(description, str(path))
    description.assumptions += hints.settle()
    return description


def from_keras(source: Any) -> Any:
    """Takes over a model, recurrent layer or cell of Keras 3 or tf_keras, copying its weights.

    A model becomes an `interop.Model`. A layer becomes an `RNN` or `Bidirectional`, which gives the
    whole sequence whatever `return_sequences` says, and a cell becomes a cell. All are in eval
    mode. An LSTM's carry is `(c, h)` here and `[h, c]` in Keras.
    """
    from interop.model import Model
    from interop.model._build import build_cell, build_layer

    found = keras.read_object(source)
    if isinstance(found, Description):
        _check_recurrent(found, repr(source.name))
        return Model(found)
    return build_layer(found) if isinstance(found, Layer) else build_cell(found)


def _as_path(value: Any, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike) or str(value).lstrip().startswith('{"'):
        raise InteropError(
            f"{argument} must be the path of a file, and got a {type(value).__name__} that is not. "
            "Write it to a file; for a model in memory, use from_keras, from_torch or from_flax."
        )
    return Path(value).expanduser()


def _check_recurrent(description: Description, origin: str) -> None:
    if description.layers:
        return
    if description.refused:
        causes = "; ".join(
            f"{name!r}: {why.rstrip('.')}" for name, why in description.refused.items()
        )
        raise UnsupportedError(f"No recurrent layer of {origin} can be loaded. {causes}.")
    raise UnsupportedError(
        f"{origin} ({description.format}) has no LSTM, GRU or simple RNN layer among its "
        f"{len(description.tensors)} tensors. jaxrnn loads recurrent models only."
    )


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
