"""What a verification found."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """One layer, or the whole model.

    Attributes:
        layer: None for the whole model.
        error: The largest difference, relative where values exceed 1. It is infinite if the two
            sides do not even agree in shape.
        compared: Which results, on which inputs.
        reference: What gave the expected values, and where it got its weights and options.
    """

    layer: str | None
    error: float
    compared: str
    reference: str

    @property
    def title(self) -> str:
        return "the whole model" if self.layer is None else repr(self.layer)


@dataclass(frozen=True)
class Verification:
    """True if something was compared and every error is within the tolerance.

    Attributes:
        not_compared: One sentence for each part that no comparison covers, with the reason.
    """

    comparisons: tuple[Comparison, ...]
    not_compared: tuple[str, ...]
    tolerance: float

    @property
    def failures(self) -> list[Comparison]:
        return [one for one in self.comparisons if not one.error <= self.tolerance]

    @property
    def ok(self) -> bool:
        return bool(self.comparisons) and not self.failures

    @property
    def largest_error(self) -> float:
        return max((one.error for one in self.comparisons), default=math.nan)

    @property
    def verdict(self) -> str:
        if not self.comparisons:
            return "NOT verified: nothing could be compared."
        word = "Verified" if self.ok else "MISMATCH"
        return f"{word}: largest error {self.largest_error:.1e}, tolerance {self.tolerance:g}."

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        lines = [self.verdict]
        for one in self.comparisons:
            mark = "WRONG" if one in self.failures else "ok"
            lines.append(
                f"  {mark} {one.error:.1e} {one.title}: {one.compared}, against {one.reference}."
            )
        return [*lines, *(f"  Not compared: {gap}" for gap in self.not_compared)]
