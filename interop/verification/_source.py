"""The file that is being verified."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from interop._description import Layer
from interop._hints import Hints
from interop._load import read
from interop.verification._recording import LARGE_BYTES, arrays_in


class Source:
    """A file, and what the user has said about it."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self._hints = path, hints
        # Reading first also refuses files that are damaged, too large or link to others.
        description = read(path, self.hints())
        arrays = list(arrays_in(description))
        self._is_whole = sum(array.nbytes for array in arrays) < LARGE_BYTES
        # A large model is not held while the framework makes its own copy.
        blanks: dict[int, Any] = {
            id(array): np.broadcast_to(np.zeros((), array.dtype), array.shape) for array in arrays
        }
        self.outline = description if self._is_whole else copy.deepcopy(description, blanks)

    def hints(self) -> Hints:
        """A new object for each reading, since it remembers what it was asked."""
        return replace(self._hints)

    def layers(self) -> dict[str, Layer]:
        """With their weights."""
        return (self.outline if self._is_whole else read(self.path, self.hints())).layers
