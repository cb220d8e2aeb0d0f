"""The search that follows edges in any of the graphs that files hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def reachable(start: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> set[Any]:
    seen = set(start)
    pending = list(seen)
    while pending:
        for item in neighbours(pending.pop()):
            if item not in seen:
                seen.add(item)
                pending.append(item)
    return seen
