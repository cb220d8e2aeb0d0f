"""What each operation of a model is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Value(NamedTuple):
    """A tensor, and the mask that travels with it as in Keras: True at the steps that count."""

    array: jax.Array
    mask: jax.Array | None = None


@dataclass(frozen=True)
class Call:
    """One call of an operation.

    Attributes:
        module: The module that holds its weights, if it has any.
        training: The model's mode, or the one that is fixed for this call.
        pinned: Whether `training` is fixed, and so overrules the module's own mode.
        key: Draws a new key; None where the caller passed no `rngs`.
    """

    name: str
    options: dict[str, Any]
    inputs: list[Value]
    module: Any
    trainable: bool
    training: bool
    pinned: bool
    key: Callable[[], jax.Array | None]

    @property
    def x(self) -> jax.Array:
        """The first input."""
        return floats(self.inputs[0].array)

    @property
    def mask(self) -> jax.Array | None:
        return self.inputs[0].mask

    def needed_key(self) -> jax.Array:
        if (key := self.key()) is not None:
            return key
        remedy = (
            "The saved model calls it with training=True, so it does that in eval mode too."
            if self.pinned
            else "Or call .eval() on the model to turn it off."
        )
        raise ValueError(
            f"The layer {self.name!r} needs randomness while training. Pass rngs=nnx.Rngs(seed), "
            f"or a new key for each call under jax.jit. {remedy}"
        )


def floats(array: jax.Array) -> jax.Array:
    """Keras's layers take integers and compute in floats."""
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(jnp.float32)
