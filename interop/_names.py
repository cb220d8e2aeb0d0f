"""Keeps names apart. Users look layers up by the results, so the suffixes are fixed."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from itertools import chain, count


def unused_name(
    name: str, taken: Collection[str], separator: str = "_", numbers: Iterable[int] | None = None
) -> str:
    """`name` or, if that is taken, `name` with the first free one of `numbers`: 1, 2, 3 ..."""
    numbered = (f"{name}{separator}{number}" for number in numbers or count(1))
    return next(candidate for candidate in chain([name], numbered) if candidate not in taken)


def unused_keras_name(name: str, taken: Collection[str]) -> str:
    """With "#2", since Keras itself gives other layers the names that end in "_1"."""
    return unused_name(name, taken, "#", chain([2], count(len(taken))))


def plain_name(name: str) -> str:
    """As TensorFlow takes it for a scope and HDF5 for one group."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_") or "layer"
