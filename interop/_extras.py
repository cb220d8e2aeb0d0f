"""Imports the packages that only some formats need."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from interop._errors import MissingExtraError

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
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
        with _without_start_up_logs() if noisy else nullcontext():
            return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {package}, which cannot be imported ({error}). "
            f"In your clone of jaxrnn, run: pip install '.[{extra}]'"
        ) from error


@contextmanager
def _without_start_up_logs() -> Iterator[None]:
    """Hides what TensorFlow's libraries print as they load, unless the user asks for all logs."""
    # Other levels need not be the user's choice: importing JAX sets this one to 1.
    level = os.environ.get(_LOG_LEVEL)
    if level == "0":
        yield
        return
    # Some lines reach the descriptor before the log level is read, so it is redirected too.
    os.environ[_LOG_LEVEL] = "3"
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with tempfile.TemporaryFile() as sink:
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
        del os.environ[_LOG_LEVEL]
        if level is not None:
            os.environ[_LOG_LEVEL] = level
