"""Finds how a module differs from what its constructor gives, and repeats those changes.

Constructor options alone would lose `eval()` on a user's model, weights tied after construction
and a replaced output layer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxrnn.persistence._encode import describe
from jaxrnn.persistence._equivalence import equivalent
from jaxrnn.persistence._options import is_weight_initializer
from jaxrnn.persistence._tensors import Path

_ABSENT = object()
_FAMILIES: dict[type, type] = {list: list, nnx.List: list, tuple: tuple, dict: dict, nnx.Dict: dict}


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
            if _is_container(original) and _is_container(rebuilt):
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
        elif _is_container(original):
            agrees = _is_container(rebuilt) and self._compare_entries(path, original, rebuilt)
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
        ours, theirs = _children(original), _children(rebuilt)
        if ours.keys() != theirs.keys() or _family(original) is not _family(rebuilt):
            return False
        if list(ours) != list(theirs):
            self.key_orders.append((path, list(ours)))
        return self._compare_children(path, original, ours, theirs)

    def _compare_attributes(self, path: Path, original: Any, rebuilt: Any) -> bool:
        if type(original) is not type(rebuilt):
            return False
        ours, theirs = _children(original), _children(rebuilt)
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


def assign(root: nnx.Module, change: dict[str, Any], decode: Callable[..., Any]) -> None:
    """Carries out one entry of a config's "assignments"."""
    *route, key = change["path"]
    parent = _follow(root, route)
    if not isinstance(parent, nnx.Module) or _is_internal(parent, str(key)):
        raise ValueError(f"{describe(change['path'])} is not an attribute that can be assigned.")
    if "same_as" in change:
        value = _follow(root, change["same_as"])
    else:
        value = decode(type(parent), key, change["value"])
    holds_state = not isinstance(value, jax.Array) and jax.tree.leaves(nnx.state([value]))
    value = nnx.data(value) if holds_state or isinstance(value, nnx.Module) else value
    if isinstance(parent, nnx.List):
        parent[key] = value
    else:
        setattr(parent, key, value)


def restore_key_orders(root: nnx.Module, config: dict[str, Any]) -> None:
    """Flax sorts keys whenever it splits a module, but a model may loop over a dict of layers."""
    for order in config.get("key_orders", ()):
        container = _follow(root, order["path"])
        entries = vars(container) if isinstance(container, nnx.Dict) else container
        for key in order["keys"]:
            entries[key] = entries.pop(key)


def _follow(node: Any, path: list[Any]) -> Any:
    for key in path:
        children = _children(node)
        if key not in children:
            raise ValueError(
                f"The config refers to {describe(tuple(path))}, which the module does not have. "
                "Has its class changed since?"
            )
        node = children[key]
    return node


def _children(node: Any) -> dict[Any, Any]:
    if _is_container(node):
        return dict(node.items() if _family(node) is dict else enumerate(node))
    if isinstance(node, nnx.Pytree):
        return {name: item for name, item in vars(node).items() if not _is_internal(node, name)}
    return {}


def _is_internal(node: Any, name: str) -> bool:
    """Flax's bookkeeping, Python's own attributes, and values that a cached property computed."""
    declared = getattr(type(node), name, None)
    return name.startswith(("_pytree__", "__")) or hasattr(declared, "attrname")


def _family(node: Any) -> type | None:
    return _FAMILIES.get(type(node))


def _is_container(node: Any) -> bool:
    return _family(node) is not None


def _summary(variable: nnx.Variable) -> str:
    shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", ()), variable.get_raw_value())
    return f"a {type(variable).__name__} of shape {shapes}"
