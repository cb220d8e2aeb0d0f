"""Finds how a module differs from what its constructor gives.

Constructor options alone would lose `eval()` on a user's model, weights tied after construction
and a replaced output layer.
"""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jaxrnn.persistence._equivalence import equivalent
from jaxrnn.persistence._options import is_weight_initializer
from jaxrnn.persistence._paths import Path, children, describe, family, is_container

_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The attribute at `path` must become `value`, or the very object that is at `same_as`."""

    path: Path
    value: Any = None
    same_as: Path | None = None


class Comparison:
    """Walks a module beside a rebuilt one that has no weights.

    Attributes:
        assignments: What would make them alike.
        obstacle: Why the last variable that had no counterpart has none.
        key_orders: The keys of those dicts whose order Flax does not keep.
    """

    def __init__(self, original: nnx.Module, rebuilt: nnx.Module) -> None:
        self.assignments: list[Assignment] = []
        self.key_orders: list[tuple[Path, list[Any]]] = []
        self.obstacle: str | None = None
        self._partners: dict[int, tuple[Path, Any]] = {}
        self._taken: dict[int, None] = {}
        self._compare((), original, rebuilt)

    def _compare(self, path: Path, original: Any, rebuilt: Any) -> bool:
        """False if the value has to be replaced as a whole."""
        if not isinstance(original, nnx.Pytree | nnx.Variable):
            if is_container(original) and is_container(rebuilt):
                return self._compare_entries(path, original, rebuilt)
            return equivalent(original, rebuilt)
        if id(original) in self._partners:
            first, partner = self._partners[id(original)]
            if partner is not rebuilt:
                self.assignments.append(Assignment(path, same_as=first))
            return True
        records: list[Any] = [self.assignments, self.key_orders, self._partners, self._taken]
        lengths = [len(record) for record in records]
        is_free = id(rebuilt) not in self._taken
        self._partners[id(original)], self._taken[id(rebuilt)] = (path, rebuilt), None
        if isinstance(original, nnx.Variable):
            agrees = self._compare_variables(path, original, rebuilt if is_free else _ABSENT)
        elif is_container(original):
            agrees = is_container(rebuilt) and self._compare_entries(path, original, rebuilt)
        else:
            agrees = is_free and self._compare_attributes(path, original, rebuilt)
        if not agrees:  # What was noted about its parts no longer applies.
            for record, length in zip(records, lengths, strict=True):
                while len(record) > length:
                    record.popitem() if isinstance(record, dict) else record.pop()
        return agrees

    def _compare_variables(self, path: Path, original: nnx.Variable, rebuilt: Any) -> bool:
        ours = _summary(original)
        theirs = (
            _summary(rebuilt) if isinstance(rebuilt, nnx.Variable) else "no variable of its own"
        )
        if ours != theirs:
            self.obstacle = f"{describe(path)} is {ours}, but the constructor makes {theirs} there"
        return ours == theirs

    def _compare_entries(self, path: Path, original: Any, rebuilt: Any) -> bool:
        ours, theirs = children(original), children(rebuilt)
        if ours.keys() != theirs.keys() or family(original) is not family(rebuilt):
            return False
        if list(ours) != list(theirs):
            self.key_orders.append((path, list(ours)))
        return self._compare_children(path, original, ours, theirs)

    def _compare_attributes(self, path: Path, original: Any, rebuilt: Any) -> bool:
        if type(original) is not type(rebuilt):
            return False
        ours, theirs = children(original), children(rebuilt)
        if isinstance(original, nnx.Rngs) and ours.keys() != theirs.keys():
            return False
        ours = {name: item for name, item in ours.items() if not is_weight_initializer(name, item)}
        return self._compare_children(path, original, ours, theirs)

    def _compare_children(
        self, path: Path, parent: Any, ours: dict[Any, Any], theirs: dict[Any, Any]
    ) -> bool:
        for key, child in ours.items():
            if not self._compare((*path, key), child, theirs.get(key, _ABSENT)):
                if isinstance(child, nnx.Variable) or not isinstance(parent, nnx.Module):
                    return False
                self.assignments.append(Assignment((*path, key), child))
        return True


def _summary(variable: nnx.Variable) -> str:
    shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", ()), variable.get_raw_value())
    return f"a {type(variable).__name__} of shape {shapes}"
