"""Activation functions by name.

`hard_sigmoid` has slope 0.2 in Keras 1 and 2, and 1/6 in Keras 3, JAX and PyTorch, so it has
two names here and the bare one is refused.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrnn._types import Array

__all__ = ["NAMES", "Activation", "canonical", "get"]

Activation = str | Callable[[Array], Array]

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "linear": jax.nn.identity,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid_keras2": lambda x: jnp.clip(0.2 * x + 0.5, 0, 1),
    "hard_sigmoid_keras3": jax.nn.hard_sigmoid,
    "hard_tanh": jax.nn.hard_tanh,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.2),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "exponential": jnp.exp,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
}

NAMES = tuple(_FUNCTIONS)
"""The known names. They follow Keras: `leaky_relu` has slope 0.2 and `gelu` is exact."""


def canonical(activation: Activation) -> Activation:
    """The name of a known function, which files can record; any other function as it is."""
    if callable(activation):
        return next((name for name, fn in _FUNCTIONS.items() if fn is activation), activation)
    if activation == "hard_sigmoid":
        raise ValueError(
            "'hard_sigmoid' has slope 0.2 in Keras 2 and 1/6 in Keras 3. "
            "Pass 'hard_sigmoid_keras2' or 'hard_sigmoid_keras3'."
        )
    if activation not in _FUNCTIONS:
        raise ValueError(
            f"Unknown activation {activation!r}. Pass a function or one of {', '.join(NAMES)}."
        )
    return activation


def get(activation: Activation) -> Callable[[Array], Array]:
    """The function that `activation` names or is.

    Example:
        >>> float(jaxrnn.activations.get("hard_sigmoid_keras2")(jnp.array(1.25)))
        0.75
    """
    known = canonical(activation)
    return _FUNCTIONS[known] if isinstance(known, str) else known
