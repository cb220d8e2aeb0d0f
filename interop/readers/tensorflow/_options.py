"""The options of TensorFlow 1's cells and wrappers, asked of the user for one layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from interop._description import ACTIVATIONS
from interop._hints import Hints
from interop._limits import MAX_ENTRIES


@dataclass(frozen=True)
class Options:
    layer: str
    hints: Hints

    def given(self, option: str) -> bool:
        return self.hints.gives(self.layer, option)

    def flag(self, option: str, default: bool) -> bool:
        return self.hints.flag(self.layer, option, default)

    def cells_only(self) -> bool:
        """Never asked for, because a cell without its wrapper is not the layer."""
        return self.given("cells_only") and self.flag("cells_only", False)

    def cells_only_remedy(self) -> str:
        return f"values={{'{self.layer}.cells_only': True}} loads its cells without that."

    def count(self, option: str, default: int) -> int:
        def valid(value: Any) -> bool:
            return isinstance(value, int) and 0 < value <= MAX_ENTRIES

        return self.hints.checked(self.layer, option, default, "a positive whole number", valid)

    def number(self, option: str, default: float) -> float:
        return self.hints.checked(self.layer, option, default, "a number", _is_number)

    def clip(self, option: str) -> float | None:
        def valid(value: Any) -> bool:
            return value is None or (_is_number(value) and value > 0)

        return self.hints.checked(self.layer, option, None, "a positive number or None", valid)

    def activation(self) -> str:
        return self.hints.choice(self.layer, "activation", "tanh", ACTIVATIONS)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and math.isfinite(value)
