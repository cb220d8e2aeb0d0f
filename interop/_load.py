"""Tells a file's format from its content and hands it to that format's reader."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interop._source import Description, Hints
from interop.readers import keras

if TYPE_CHECKING:
    from interop.model import Model


def load(
    path: str | os.PathLike[str],
    *,
    architecture: str | os.PathLike[str] | None = None,
    assume_defaults: bool = False,
    values: Mapping[str, Any] | None = None,
) -> Model:
    """Loads a trained model as an `interop.Model` in eval mode."""
    from interop.model import Model

    hints = Hints(
        architecture=None if architecture is None else Path(architecture),
        values=values or {},
        assume_defaults=assume_defaults,
    )
    return Model(read(path, hints))


def read(path: str | os.PathLike[str], hints: Hints | None = None) -> Description:
    """Everything in a file as plain data. Imports no JAX."""
    hints = hints or Hints()
    description = keras.read(Path(path), hints)
    description.assumptions = hints.settle()
    return description
