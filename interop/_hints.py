"""What the user says about a file, and the record of what the readers had to ask."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from interop._errors import InteropError, UnrecordedError
from interop._files import as_path
from interop._source import Assumption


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
    _asked: dict[tuple[str, str], Assumption] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, architecture: Any, values: Mapping[str, Any] | None, assume: bool) -> Hints:
        """From the arguments of `load`."""
        path = None if architecture is None else as_path(architecture, "architecture")
        return cls(architecture=path, values=values or {}, assume_defaults=assume)

    def gives(self, layer: str, option: str) -> bool:
        return option in self.values or f"{layer}.{option}" in self.values

    def ask(self, layer: str, option: str, default: Any) -> Any:
        """The user's value for an option that the file lacks, else the writer's `default`."""
        value = self.values.get(f"{layer}.{option}", self.values.get(option, default))
        answer = Assumption(layer, option, value, self.gives(layer, option))
        return self._asked.setdefault((layer, option), answer).value

    def checked(
        self, layer: str, option: str, default: Any, wanted: str, is_valid: Callable[[Any], bool]
    ) -> Any:
        """As `ask`. `wanted` describes the valid values."""
        if not is_valid(value := self.ask(layer, option, default)):
            raise InteropError(f"{layer}.{option} is {value!r}. Pass {wanted}.")
        return value

    def choice(self, layer: str, option: str, default: Any, choices: Collection[Any]) -> Any:
        listed = list(choices)
        return self.checked(layer, option, default, f"one of {listed}", listed.__contains__)

    def flag(self, layer: str, option: str, default: bool) -> bool:
        return bool(self.choice(layer, option, default, (True, False)))

    def settle(self) -> list[Assumption]:
        """All that was asked. Refuses, naming every open option at once, rather than guess."""
        assumptions = list(self._asked.values())
        guessed = [a for a in assumptions if not a.given]
        if guessed and not self.assume_defaults:
            names = ", ".join(f"{a.layer}.{a.option} (usually {a.value!r})" for a in guessed)
            raise UnrecordedError(
                f"The file does not record {names}, which change the result. Pass architecture=, "
                "the values themselves in values=, or assume_defaults=True."
            )
        asked = {key for a in assumptions for key in (a.option, f"{a.layer}.{a.option}")}
        if unused := sorted(set(self.values) - asked):
            raise UnrecordedError(
                f"values= names {unused}, which the file does not leave open. "
                f"Remove them or choose from {sorted(asked)}."
            )
        return assumptions
