"""Has the source's own framework run a file, and compares the converted model with that."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from interop import _native as native
from interop._errors import InteropError
from interop._extras import require
from interop._files import as_path
from interop._hints import Hints
from interop._load import load
from interop._quiet import quietly
from interop._tolerance import TOLERANCE
from interop.verification._compare import compare
from interop.verification._jaxrnn import record_jaxrnn
from interop.verification._keras import record_keras
from interop.verification._onnx import record_onnx
from interop.verification._recording import Recording
from interop.verification._report import Verification
from interop.verification._source import Source
from interop.verification._tensorflow import record_tensorflow
from interop.verification._torch import record_torch

# By the first word of the format's name: the package that runs a file, and how.
_RECORDERS = {
    "Keras": ("tensorflow", record_keras),
    "PyTorch": ("torch", record_torch),
    "ONNX": ("onnxruntime", record_onnx),
}
_OTHERWISE = "tensorflow", record_tensorflow


def verify(
    source: str | os.PathLike[str],
    converted: Any = None,
    *,
    architecture: str | os.PathLike[str] | None = None,
    assume_defaults: bool = False,
    values: Mapping[str, Any] | None = None,
    layer: str | None = None,
    tolerance: float = TOLERANCE,
) -> Verification:
    """Runs a file in its own framework and compares `converted` with it, on seeded inputs.

    Each recurrent layer is compared on ragged rows from a non-zero carry, and then the whole model
    where Keras can run it. No code from the file is run. A mismatch raises nothing: test the
    result, or its `ok`, and print it to see what was and was not compared.

    Args:
        source: A file that `load` takes.
        converted: An `interop.Model`, a layer, layers by name, or a converted file. By default,
            what `load` makes of `source`.
        architecture, assume_defaults, values: As for `load`; they apply to `source`.
        layer: Compare this layer of `source` alone.
        tolerance: The largest error that passes.
    """
    if not 0 <= tolerance < math.inf:
        raise InteropError(f"The tolerance is {tolerance}. Give a small positive number.")
    options: dict[str, Any] = {"architecture": architecture, "assume_defaults": assume_defaults}
    if isinstance(converted, str | os.PathLike):
        converted = load(converted)
    recording = record(source, values=values, **options)
    if converted is None:
        converted = load(source, values=values, **options)
    return compare(recording, converted, layer=layer, tolerance=tolerance)


def record(
    source: str | os.PathLike[str],
    *,
    architecture: str | os.PathLike[str] | None = None,
    assume_defaults: bool = False,
    values: Mapping[str, Any] | None = None,
    progress: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> Recording:
    """The first half of `verify`. Its result is small, whatever the size of the model.

    Each stage runs inside `progress(message)`.
    """
    hints = Hints.of(architecture, values, assume_defaults)
    with progress(f"Reading {source}"):
        opened = Source(as_path(source, "source"), hints)
        package, recorder = _RECORDERS.get(opened.outline.format.split()[0], _OTHERWISE)
        if native.recognises(opened.path):
            recorder = record_jaxrnn
        else:
            with quietly():
                require(package, "Verifying")
    recording = Recording(opened.outline)
    running = progress(f"Running {source} in its own framework")
    with running, quietly(), recording.attempt("The file"):
        recorder(opened, recording)
    return recording
