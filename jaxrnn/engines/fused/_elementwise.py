"""Rewrites elementwise JAX code into primitives that Mosaic GPU lowers, and lowers well.

The GPU's own tanh instruction promises only 11 bits, which would be all that is left of a forget
gate near one, and exact division is a subroutine. `exp2` and `rsqrt` are single instructions with
about 22 bits, so both functions are built from those.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxrnn._types import Array, PyTree


def _sigmoid(x: Array) -> Array:
    root = lax.rsqrt(1 + lax.exp2(x * -math.log2(math.e)))
    return root * root


def _tanh(x: Array) -> Array:
    square = x * x
    # Near zero the difference would cancel, so the series takes over.
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return jnp.where(square < 1 / 36, series, 1 - 2 * _sigmoid(-2 * x))


def _integer_pow(x: Array, y: int) -> Array:
    """Mosaic lacks most exponents below two, which the derivative of a quotient has."""
    power = functools.reduce(operator.mul, [x] * abs(y), jnp.ones_like(x))
    return power if y >= 0 else 1 / power


_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "logistic": lambda x, accuracy: _sigmoid(x),
    "tanh": lambda x, accuracy: _tanh(x),
    "add_any": operator.add,
    "integer_pow": _integer_pow,
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def call_rewritten(fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    closed, results = jax.make_jaxpr(fn, return_shape=True)(*arguments)
    return jax.tree.structure(results).unflatten(_evaluate(closed, jax.tree.leaves(arguments)))


def _evaluate(closed: Any, arguments: Sequence[Array]) -> list[Array]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        if primitive.name in _CALLS:
            results = _evaluate(equation.params[_CALLS[primitive.name]], operands)
        elif primitive.name in _REPLACEMENTS:
            results = [_REPLACEMENTS[primitive.name](*operands, **equation.params)]
        else:
            results = [primitive.bind(*operands, **equation.params)]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
