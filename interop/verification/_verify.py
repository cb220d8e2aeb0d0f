"""Has the source's own framework run a file, and compares the converted model with that."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from interop import _native as native
from interop._errors import InteropError
from interop._files import as_path
from interop._hints import Hints
from interop._load import load
from interop._quiet import quietly
from interop._tolerance import TOLERANCE
from interop.model._build import build_layer
from interop.verification._compare import compare, runner_of
from interop.verification._keras import record_keras
from interop.verification._onnx import record_onnx
from interop.verification._recording import Recording, record_layer
from interop.verification._report import Verification
from interop.verification._source import Source
from interop.verification._tensorflow import record_tensorflow
from interop.verification._torch import record_torch

# By the first word of the format's name. The other formats are TensorFlow's.
_RECORDERS = {"Keras": record_keras, "PyTorch": record_torch, "ONNX": record_onnx}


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
) -> Recording:
    """The first half of `verify`. Its result is small, whatever the size of the model."""
    hints = Hints.of(architecture, values, assume_defaults)
    opened = Source(as_path(source, "source"), hints)
    recording = Recording(opened.outline)
    with quietly():
        if native.recognises(opened.path):
            for name, layer in opened.layers().items():
                run = runner_of(build_layer(layer))
                recording.layers[name] = record_layer(layer, "jaxrnn loading the file", run)
            return recording
        recorder = _RECORDERS.get(opened.outline.format.split()[0], record_tensorflow)
        with recording.attempt("The file"):
            recorder(opened, recording)
    return recording
