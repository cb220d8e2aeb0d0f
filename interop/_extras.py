"""Imports the packages that only some formats need."""

from __future__ import annotations

import importlib
import sys
from contextlib import nullcontext
from typing import Any

from interop._errors import MissingExtraError
from interop._quiet import without_start_up_logs

_EXTRAS = {
    **dict.fromkeys(("tensorflow", "tf_keras", "keras"), "tf"),
    **dict.fromkeys(("onnx", "onnxruntime"), "onnx"),
    "torch": "torch",
}


def require(module: str, purpose: str) -> Any:
    """Imports `module`, or says which extra `purpose` (such as "Reading a SavedModel") needs."""
    package = module.partition(".")[0]
    extra = _EXTRAS[package]
    noisy = extra == "tf" and package not in sys.modules
    try:
        with without_start_up_logs() if noisy else nullcontext():
            return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {package}, which cannot be imported ({error}). "
            f"In your clone of jaxrnn, run: pip install '.[{extra}]'"
        ) from error


def require_keras(generation: int, purpose: str) -> Any:
    """Keras 3, or Keras 2 as tf_keras."""
    return require("keras" if generation == 3 else "tf_keras", purpose)
