"""Keeps other frameworks' advice to their own users out of our results."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


@contextmanager
def quietly() -> Iterator[None]:
    """Hides warnings, and log records below errors, until the block ends."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def without_start_up_logs() -> Iterator[None]:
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
