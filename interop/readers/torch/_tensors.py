"""PyTorch's tensors as arrays, from a pickle or a safetensors file."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from interop._errors import InteropError, UnsupportedError, damaged
from interop._extras import require
from interop._files import first_bytes, is_safetensors
from interop._limits import MAX_NESTING, check_bytes, check_entries, check_tensors

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NUMPY_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def recognises(path: Path) -> bool:
    if not path.is_file():
        return False
    start = first_bytes(path)
    # The pickle is the first entry of the archive, so this holds for a truncated file too.
    zipped = start.startswith(b"PK\x03\x04") and b"/data.pkl" in start
    return zipped or _LEGACY_MAGIC in start[:32] or is_safetensors(path)


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], list[str], dict[str, str]]:
    """The tensors by dotted name, the names of those that belong to optimisers, and metadata."""
    if is_safetensors(path):
        tensors, metadata = _read_safetensors(path)
        return tensors, [], metadata
    return *_read_pickle(path), {}


def _read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16.
    import safetensors

    check_bytes(path, path.stat().st_size)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            check_entries(path, len(keys := file.keys()))
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise damaged(f"The safetensors file {path}", error) from error


def _read_pickle(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    torch = require("torch", "Reading a PyTorch state dict")
    content = _unpickle(torch, path)
    kept, skipped = {}, []
    for count, (name, value, in_optimiser) in enumerate(_leaves(path, content, (), False), 1):
        check_entries(path, count)
        if not isinstance(value, torch.Tensor):
            continue
        if in_optimiser:
            skipped.append(name)
        elif name in kept:
            raise InteropError(f"{path} has two tensors named {name!r}. Save one state dict alone.")
        else:
            kept[name] = value
    check_tensors(path, [(tensor.shape, tensor.element_size()) for tensor in kept.values()])
    return {name: to_numpy(tensor) for name, tensor in kept.items()}, skipped


def _unpickle(torch: Any, path: Path) -> Any:
    try:
        if first_bytes(path, 2) == b"PK":
            with zipfile.ZipFile(path) as archive:
                entries = archive.infolist()
            if any(entry.filename.endswith("/constants.pkl") for entry in entries):
                raise UnsupportedError(
                    f"{path} is a TorchScript program, and programs are never loaded. If you "
                    "trust it, save torch.jit.load(path).state_dict() and load that."
                )
            check_bytes(path, sum(entry.file_size for entry in entries))
        else:
            check_bytes(path, path.stat().st_size)
        # Given an open file, torch does not choose a format from the extension.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except InteropError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise UnsupportedError(
                f"{path} holds a pickled {needed[1]}, and loading that would run code. If you "
                "trust the file, open it in PyTorch and save model.state_dict() alone."
            ) from error
        # PyTorch's own message would advise loading it without weights_only.
        raise damaged(f"The PyTorch file {path}", type(error).__name__) from error


def _leaves(
    path: Path, value: Any, keys: tuple[Any, ...], in_optimiser: bool
) -> Iterator[tuple[str, Any, bool]]:
    """Everything in nested containers, the containers too, so that the caller can count them."""
    if len(keys) > MAX_NESTING:
        raise InteropError(f"{path} nests more than {MAX_NESTING} deep. Save the state dict alone.")
    if not isinstance(value, int | float | str):  # Vocabularies and loss histories are long.
        yield ".".join(map(str, keys)), value, in_optimiser
    if isinstance(value, Mapping | list | tuple):
        in_optimiser |= isinstance(value, Mapping) and "param_groups" in value
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(path, item, (*keys, key), in_optimiser)


def to_numpy(tensor: Any) -> np.ndarray:
    if tensor.is_meta:
        raise InteropError(
            "The weights are on the meta device and have no values. Load them first."
        )
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    narrow = tensor.is_floating_point() and str(tensor.dtype) not in _NUMPY_FLOATS
    return (tensor.float() if narrow else tensor).numpy(force=True)
