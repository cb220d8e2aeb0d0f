"""Modules by the names that they have in a file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx


class ByName(nnx.Module, Mapping[str, Any]):
    """Unlike `nnx.Dict`, it keeps the file's order, and takes names such as "values" or "train"."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(
        self, modules: Mapping[str, Any], refused: Mapping[str, str] | None = None
    ) -> None:
        self._names = tuple(modules)
        self._refused = tuple((refused or {}).items())
        for name, module in modules.items():
            self[name] = module

    def __getitem__(self, name: str) -> Any:
        return getattr(self, self._attribute(name))

    def __setitem__(self, name: str, module: Any) -> None:
        """Replaces a module, as for a new output layer."""
        setattr(self, self._attribute(name), module)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _attribute(self, name: str) -> str:
        if name not in self._names:
            if reason := dict(self._refused).get(name):
                raise KeyError(f"{name!r} was not loaded: {reason}. Its weights are in .tensors.")
            raise KeyError(f"There is no {name!r}. Choose from {list(self)}.")
        reserved = name.startswith(("_", "(")) or name == "deterministic" or hasattr(ByName, name)
        return f"({name})" if reserved else name
