"""The formats that can be written, and which one a path asks for. Imports nothing heavy."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from interop._errors import InteropError
from interop._files import is_pattern

Format = Literal["jaxrnn", "keras3", "keras2", "saved_model", "tf1", "torch"]

TITLES: dict[Format, str] = {
    "jaxrnn": "jaxrnn",
    "keras3": "Keras 3",
    "keras2": "Keras 2",
    "saved_model": "SavedModel",
    "tf1": "TF1 checkpoint",
    "torch": "PyTorch state dict",
}
# A suffix means the first format that lists it. A folder or a prefix may have any name.
_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "jaxrnn": (".safetensors",),
    "keras3": (".keras",),
    "keras2": (".h5", ".hdf5"),
    "saved_model": ("",),
    "tf1": (".ckpt",),
    "torch": (".pt", ".pth", ".safetensors"),
}
_SAVED_MODEL_ENTRIES = {
    "saved_model.pb",
    "keras_metadata.pb",
    "fingerprint.pb",
    "variables",
    "assets",
}


def choose_format(path: Path, format: str | None) -> Format:
    if path.name.endswith(".weights.h5"):
        raise InteropError(
            f"{path} names a file of weights alone, which would lose the architecture. "
            "End it in .keras or in a plain .h5."
        )
    fitting = [name for name, suffixes in _SUFFIXES.items() if path.suffix in suffixes]
    if format is None and not fitting:
        raise InteropError(
            f"The format of {path} cannot be told from its suffix. Use .safetensors (jaxrnn), "
            ".keras, .h5, .ckpt (TF1), .pt (PyTorch) or none (SavedModel), or name the format."
        )
    chosen = next((name for name in TITLES if name == (format or fitting[0])), None)
    if chosen is None:
        raise InteropError(f"There is no format {format!r}. Choose from {', '.join(TITLES)}.")
    if chosen not in (*fitting, "saved_model", "tf1"):
        raise InteropError(
            f"{TITLES[chosen]} files end in {' or '.join(_SUFFIXES[chosen])}, and {path} does not. "
            "Rename it."
        )
    return chosen


def check_destination(path: Path, format: Format, *, overwrite: bool) -> None:
    """Refuses, before any work is done, a path that cannot or must not be written."""
    if not path.absolute().parent.is_dir():
        raise InteropError(f"There is no folder {path.parent} for {path.name}. Create it first.")
    if format in ("saved_model", "tf1") and is_pattern(path.absolute()):
        raise InteropError(
            f"TensorFlow would take {path.absolute()} for a pattern and could not open it. "
            "Choose a path without *, ? and [."
        )
    if path.is_dir():
        entries = {entry.name for entry in path.iterdir()}
        if format != "saved_model" or not entries <= _SAVED_MODEL_ENTRIES:
            raise InteropError(
                f"{path} is a folder that holds more than the export would replace. "
                "Name a new file or folder."
            )
    elif path.exists() and format == "saved_model":
        raise InteropError(f"{path} is a file, and a SavedModel is a folder. Choose another name.")
    if not overwrite and (taken := _existing(path, format)):
        raise InteropError(
            f"{taken[0]} exists. Choose another name, or replace it with --force (overwrite=True)."
        )


def _existing(path: Path, format: Format) -> list[Path]:
    """What writing to `path` would replace."""
    if format == "saved_model" and path.is_dir():
        return [path] if any(path.iterdir()) else []
    parts = (".index", ".meta", ".data-00000-of-00001") if format == "tf1" else ("",)
    return [found for part in parts if (found := path.with_name(path.name + part)).exists()]
