"""What reaches a cell besides its carry and inputs."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrnn._noise import Path, keep_scale, salt
from jaxrnn._types import Array, PyTree, Randomness, is_inexact, static

_FIRST_STEP = np.int32(0)


def as_key(rngs: Randomness | None) -> Array | None:
    """One key from whatever the user passed as `rngs=`; a stream advances by one."""
    if isinstance(rngs, nnx.Rngs):
        streams = [name for name in ("dropout", "default", "carry") if name in rngs]
        return rngs[streams[0]]() if streams else None
    if isinstance(rngs, nnx.RngStream):
        return rngs()
    if rngs is None or (isinstance(rngs, jax.Array) and jax.random.key_data(rngs).ndim == 1):
        return rngs
    raise TypeError(
        f"rngs must be one key, an nnx.Rngs or an nnx.RngStream, not {rngs!r}. "
        "Pass jax.random.key(seed)."
    )


def folded(key: Array | None, number: Any) -> Array | None:
    return None if key is None else jax.random.fold_in(key, number)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    rate: float | Array
    variational: bool = static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The surroundings of one step or, when `time_axis` is set, of a whole sequence.

    Attributes:
        constants: The same at every step.
        key: The call's key, the same at every step.
        step: The position in time, or a vector of them for a sequence.
        state_dropouts: What enclosing wrappers ask the innermost cells to apply to their state.
        path: The place in the model, which gives each part its own randomness.
        time_axis: Where a sequence has its time axis.
    """

    constants: PyTree = None
    key: Array | None = None
    step: Any = _FIRST_STEP
    state_dropouts: tuple[Dropout, ...] = ()
    path: Path = static(())
    time_axis: int | None = static(None)

    def child(self, name: int | str) -> Context:
        return dataclasses.replace(self, path=(*self.path, name))

    def at(self, step: Array) -> Context:
        """The context of one step of this sequence."""
        return dataclasses.replace(self, step=step, time_axis=None)

    def own_key(self) -> Array | None:
        """A key for this place in the model, the same at every step."""
        return folded(self.key, salt(self.path))

    def scale(self, dropout: Dropout, like: Array) -> Array:
        """A dropout mask for steps like `like`; a variational one has a time axis of size 1."""
        if self.key is None:
            raise ValueError(
                "Dropout needs randomness while training. Pass rngs=nnx.Rngs(seed), or a new key "
                "for each call under jax.jit, or call .eval() on the model to turn dropout off."
            )
        step = self.step
        if dropout.variational:
            step = 0 if self.time_axis is None else jnp.zeros(1, jnp.int32)
        return keep_scale(
            self.key, self.path, dropout.rate, like, step=step, time_axis=self.time_axis
        )

    def drop(self, dropout: Dropout, tree: PyTree) -> PyTree:
        """Applies a separate mask to each floating-point leaf."""

        def drop_leaf(index: int, leaf: Array) -> Array:
            if not is_inexact(leaf):
                return leaf
            leaf = jnp.asarray(leaf)
            one_step = leaf if self.time_axis is None else leaf.sum(self.time_axis)
            return rescale(leaf, self.child(index).scale(dropout, one_step))

        leaves, structure = jax.tree.flatten(tree)
        return structure.unflatten(map(drop_leaf, range(len(leaves)), leaves))

    def state_scale(self, like: Array) -> Array | None:
        """The product of the masks that enclosing wrappers ask for on a state like `like`."""
        scales = [
            self.child(f"state {depth}").scale(dropout, like)
            for depth, dropout in enumerate(self.state_dropouts)
        ]
        return functools.reduce(operator.mul, scales) if scales else None


def rescale(value: Array, scale: Array | None) -> Array:
    """`value * scale` in the dtype of `value`."""
    return value if scale is None else (value.astype(scale.dtype) * scale).astype(value.dtype)
