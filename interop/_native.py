"""Opens the files that `jaxrnn.save` writes. They hold modules, so no reader is involved."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from interop._errors import InteropError
from interop._files import first_bytes
from interop._hints import Hints
from interop._limits import check_bytes

if TYPE_CHECKING:
    from interop.model import Model


def recognises(path: Path) -> bool:
    """The metadata comes first in the header, so this holds for a truncated file too."""
    return path.is_file() and first_bytes(path)[8:].startswith(b'{"__metadata__":{"jaxrnn_')


def load(path: Path, hints: Hints) -> Model:
    """The saved `Model`, or one whose `layers` are the outermost layers of the saved module."""
    import jaxrnn
    from interop.model import Model
    from interop.model._describe import describe_module

    if hints.architecture is not None or hints.values:
        raise InteropError(f"{path} records everything. Leave architecture= and values= out.")
    check_bytes(path, path.stat().st_size)
    try:
        module = jaxrnn.load(path)
    except ValueError as error:
        raise InteropError(str(error)) from error
    if not isinstance(module, Model):
        return Model(describe_module(module))
    module.eval()
    return module
