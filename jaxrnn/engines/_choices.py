"""Holds cells to the engine that was asked for, and tells users which one they get."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn._tracing import restricted
from jaxrnn._types import Engine

# Part of the key of JAX's caches, so that a call which is compiled already is traced again.
_listener = jax.make_user_context(None)


class EngineChoice(NamedTuple):
    """The engine that a cell gets ("fused", "scan" or "reference"), and why."""

    cell: str
    engine: str
    reason: str


class Request(NamedTuple):
    """The engine that a call asks of one cell."""

    cell: str
    engine: Engine

    def settle(self, engine: Engine, reason: str) -> None:
        """Notes that the cell gets `engine`; `reason` says why, if another was asked for."""
        if self.engine == "fused" != engine:
            raise ValueError(
                f"engine='fused' cannot run {self.cell}: {reason}. Use engine='auto', which "
                "takes the fastest engine that can."
            )
        if _listener.value is not None:
            reason = "it was asked for" if engine == self.engine else reason
            _listener.value.choices[EngineChoice(self.cell, engine, reason)] = None


@dataclasses.dataclass(eq=False)
class _Listener:
    choices: dict[EngineChoice, None] = dataclasses.field(default_factory=dict)


def which_engine(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[EngineChoice]:
    """The engines that `fn(*args, **kwargs)` would use, with reasons. Nothing is run or changed.

    Args:
        fn: A layer, a model that holds layers, `dynamic_rnn`, or a function that calls any of them.
        *args, **kwargs: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        One entry for each distinct cell and choice. A call that would fail under `jax.jit`
        raises its error.

    Example:
        >>> layer = jaxrnn.RNN(nnx.GRUCell(3, 5, rngs=nnx.Rngs(0)))
        >>> (choice,) = jaxrnn.which_engine(layer, jnp.ones((2, 9, 3)))
        >>> choice.engine, choice.reason
        ('reference', 'only built-in cells have faster engines')
    """
    leaves, structure = jax.tree.flatten((fn, args, kwargs))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = [index for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)]

    def call(*leaves: Any) -> Any:
        fn, args, kwargs = structure.unflatten(leaves)
        # A training step may only change its arguments, and what nothing needs is not lowered.
        needed = fn(*args, **kwargs), fn, args, kwargs
        return [leaf for leaf in jax.tree.leaves(needed) if isinstance(leaf, kinds)]

    with _listener(listener := _Listener()):
        jax.jit(restricted(call, leaves, arrays)).lower(*(leaves[index] for index in arrays))
    return list(listener.choices)
