"""Rewrites elementwise JAX code into primitives that Mosaic GPU lowers, and lowers well.

The GPU's own tanh instruction promises only 11 bits, which would be all that is left of a forget
gate near one, and exact division is a subroutine. `exp2` and `rsqrt` are single instructions with
about 22 bits, so both functions are built from those.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array, PyTree
from jaxrnn.engines._interpreter import call, evaluate, read, variables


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
    "reduce_sum": lambda x, **_: x.reshape(()),  # Of a scalar. Derivatives on a mesh have these.
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def call_rewritten(
    fn: Callable[[PyTree], PyTree], like: PyTree, obtain: Callable[[list[Array]], PyTree]
) -> PyTree:
    """`fn` of an argument that takes time to `obtain`, and has the types of `like`.

    What does not depend on it is computed first, and `obtain` is given the results of that.
    """
    closed, results = jax.make_jaxpr(fn, return_shape=True)(like)
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    waiting = evaluate(jaxpr.eqns, values, _apply)
    early = [values[v] for equation in waiting for v in variables(equation.invars) if v in values]
    values.update(zip(jaxpr.invars, jax.tree.leaves(obtain(early)), strict=True))
    evaluate(waiting, values, _apply)
    return jax.tree.structure(results).unflatten(read(jaxpr.outvars, values))


def _apply(equation: Any, operands: list[Array]) -> list[Array]:
    primitive, params = equation.primitive, equation.params
    if primitive.name not in _CALLS:
        return [_REPLACEMENTS.get(primitive.name, primitive.bind)(*operands, **params)]
    closed = params[_CALLS[primitive.name]]
    return call(closed.jaxpr, [*closed.consts, *operands], _apply)
