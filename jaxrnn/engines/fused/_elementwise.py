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
    waiting = _evaluate(jaxpr.eqns, values)
    early = [values[v] for equation in waiting for v in _variables(equation) if v in values]
    values.update(zip(jaxpr.invars, jax.tree.leaves(obtain(early)), strict=True))
    _evaluate(waiting, values)
    return jax.tree.structure(results).unflatten(_read(jaxpr.outvars, values))


def _evaluate(equations: Sequence[Any], values: dict[Any, Array]) -> list[Any]:
    """Adds to `values`, and returns the equations that still lack an operand."""
    waiting = []
    for equation in equations:
        if all(variable in values for variable in _variables(equation)):
            results = _apply(equation, _read(equation.invars, values))
            values.update(zip(equation.outvars, results, strict=True))
        else:
            waiting.append(equation)
    return waiting


def _apply(equation: Any, operands: list[Array]) -> list[Array]:
    primitive, params = equation.primitive, equation.params
    if primitive.name not in _CALLS:
        return [_REPLACEMENTS.get(primitive.name, primitive.bind)(*operands, **params)]
    closed = params[_CALLS[primitive.name]]
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))
    _evaluate(jaxpr.eqns, values)
    return _read(jaxpr.outvars, values)


def _variables(equation: Any) -> list[Any]:
    return [atom for atom in equation.invars if not isinstance(atom, Literal)]


def _read(atoms: Sequence[Any], values: dict[Any, Array]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]
