"""What a reader finds in a file, and what the user may tell it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from interop._description import Layer
from interop._errors import UnrecordedError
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


@dataclass(kw_only=True)
class Hints:
    """What the user says about a file; readers ask it for whatever the file leaves open.

    Attributes:
        architecture: A Keras JSON architecture, or a TensorFlow graph, for a file of weights.
        values: Options by name (`forget_bias`), or for one layer (`lstm_1.forget_bias`).
        assume_defaults: Take the writer's default for every other open option.
    """

    architecture: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    assume_defaults: bool = False
    _assumptions: list[Assumption] = field(default_factory=list, init=False)

    def ask(self, layer: str, option: str, default: Any) -> Any:
        """The user's value for an option that the file lacks, else the writer's `default`."""
        keys = [key for key in (f"{layer}.{option}", option) if key in self.values]
        value = self.values[keys[0]] if keys else default
        self._assumptions.append(Assumption(layer, option, value, given=bool(keys)))
        return value

    def settle(self) -> list[Assumption]:
        """All that was asked. Refuses, naming every open option at once, rather than guess."""
        guessed = [a for a in self._assumptions if not a.given]
        if guessed and not self.assume_defaults:
            names = ", ".join(f"{a.layer}.{a.option} (usually {a.value!r})" for a in guessed)
            raise UnrecordedError(
                f"The file does not record {names}, which change the result. Pass architecture=, "
                "the values themselves in values=, or assume_defaults=True."
            )
        asked = {key for a in self._assumptions for key in (a.option, f"{a.layer}.{a.option}")}
        if unused := sorted(set(self.values) - asked):
            raise UnrecordedError(
                f"values= names {unused}, which the file does not leave open. "
                f"Remove them or choose from {sorted(asked)}."
            )
        return self._assumptions
