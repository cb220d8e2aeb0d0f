"""Runs modules that change their own state (dropout counters, batch statistics) under JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxrnn._types import Array, PyTree, static

Changes = dict[int, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A module as a pytree of arrays, from which a private copy can be made inside any trace.

    Only the arrays that a call changed are handed back. A module that changes nothing can
    therefore be closed over by `jax.jit`, where writing to it would be an error.
    """

    leaves: list[Array]
    structure: Any = static()

    @classmethod
    def of(cls, module: Any) -> Snapshot:
        # In a list, so that a cell that is a plain Python object passes through as well.
        return cls(*jax.tree.flatten(nnx.split([module])))

    def call(self, fn: Callable[[Any], PyTree], changes: Changes | None = None) -> PyTree:
        """`(fn(module), changes)`: the earlier `changes` and those that `fn` made."""
        before = self._with(changes or {})
        (module,) = nnx.merge(*self.structure.unflatten(before))
        result = fn(module)
        after = Snapshot.of(module).leaves
        if len(after) != len(before):
            raise ValueError(
                f"{type(module).__name__} added or removed a variable while it ran, which a "
                "compiled loop cannot follow. Return the value among the cell's outputs instead."
            )
        made = {i: new for i, new in enumerate(after) if new is not before[i]}
        return result, {**(changes or {}), **made}

    def write(self, module: Any, changes: Changes) -> None:
        """Applies `changes` to the module that this snapshot was taken of."""
        if changes:
            nnx.update([module], self.structure.unflatten(self._with(changes))[1])

    def _with(self, changes: Changes) -> list[Array]:
        return [changes.get(i, leaf) for i, leaf in enumerate(self.leaves)]
