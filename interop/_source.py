"""What a reader finds in a file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from interop._description import Layer
from interop._errors import UnsupportedError
from interop._graph import Graph


@dataclass(frozen=True)
class Assumption:
    """A value that changes the result and that the file does not record."""

    layer: str
    option: str
    value: Any
    given: bool  # By the user; otherwise it is the writer's default.


@dataclass(eq=False, kw_only=True)
class Description:
    """Everything in one file.

    Attributes:
        format: The format's name, for people.
        layers: The recurrent layers by their names in the file.
        graph: The whole model, where the file records one.
        tensors: Every other tensor by name, so that nothing is dropped silently. The weights of
            the graph's operations are among them, as `<operation>/<weight>`.
        skipped: The names of tensors that only training needs (optimiser slots), left unread.
        refused: Why each recurrent layer that is not in `layers` was left out. Its weights are in
            `tensors`.
        notes: Sentences for the user.
        assumptions: Values that came from the user or from the writer's defaults.
    """

    format: str
    layers: dict[str, Layer]
    graph: Graph | None = None
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)

    def check_recurrent(self, origin: str) -> None:
        """Refuses a source of which no recurrent layer could be read."""
        if self.layers:
            return
        if self.refused:
            causes = "; ".join(f"{name!r}: {why.rstrip('.')}" for name, why in self.refused.items())
            raise UnsupportedError(f"No recurrent layer of {origin} can be loaded. {causes}.")
        raise UnsupportedError(
            f"{origin} ({self.format}) has no LSTM, GRU or simple RNN layer among its "
            f"{len(self.tensors)} tensors. jaxrnn loads recurrent models only."
        )
