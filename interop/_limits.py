"""Limits on what a file may declare, checked before any memory is taken."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path

from interop._errors import InteropError

LIMIT_VARIABLE = "JAXRNN_MAX_BYTES"
MAX_TENSOR_BYTES = 8 << 30  # All the tensors of one file, unless LIMIT_VARIABLE says otherwise.
MAX_CONFIG_BYTES = 64 << 20  # An architecture or other JSON.
MAX_ENTRIES = 100_000  # Tensors, groups or layers in one file.
MAX_OPERATIONS = 1_000_000  # In a TensorFlow or ONNX graph, with every call inlined.
MAX_NESTING = 32  # Models within models, or calls within calls.


def max_tensor_bytes() -> int:
    setting = os.environ.get(LIMIT_VARIABLE, str(MAX_TENSOR_BYTES))
    if not setting.isdecimal():
        raise InteropError(f"{LIMIT_VARIABLE} is {setting!r}. Set it to a whole number of bytes.")
    return int(setting)


def check_bytes(path: Path | str, declared: int) -> None:
    """Refuses a file whose tensors would take `declared` bytes, if that is past the limit."""
    if declared > (limit := max_tensor_bytes()):
        raise InteropError(
            f"{path} declares {declared:,} bytes of tensors, and the limit is {limit:,}. "
            f"If the model really is that large, set {LIMIT_VARIABLE} to a higher number of bytes."
        )


def check_tensors(path: Path | str, tensors: Iterable[tuple[Iterable[int], int]]) -> None:
    """As `check_bytes`, given the shape and the bytes per element of every tensor to be read."""
    sizes = [math.prod(map(int, shape)) * itemsize for shape, itemsize in tensors]
    check_entries(path, len(sizes))
    check_bytes(path, sum(sizes))


def check_entries(path: Path | str, count: int) -> None:
    if count > MAX_ENTRIES:
        raise InteropError(
            f"{path} has more than {MAX_ENTRIES:,} tensors or layers, which is the limit. "
            "Save the recurrent part of the model alone."
        )


def check_graph(origin: Path | str, operations: int, depth: int) -> None:
    if operations > MAX_OPERATIONS or depth > MAX_NESTING:
        raise InteropError(
            f"{origin} has more than {MAX_OPERATIONS:,} operations or {MAX_NESTING} nested calls, "
            "which are the limits. Export the recurrent part of the model alone."
        )


def check_config(path: Path | str, declared: int) -> None:
    if declared > MAX_CONFIG_BYTES:
        raise InteropError(
            f"The architecture in {path} takes {declared:,} bytes, and the limit is "
            f"{MAX_CONFIG_BYTES:,}. Check that this is the right file."
        )
