"""Evaluates a traced function one equation at a time, so that an engine can replace some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxrnn._types import Array

Apply = Callable[[JaxprEqn, list[Array]], list[Array]]


def as_traced(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    """The equation's results, under the names and settings with which it was traced."""
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(
    equations: Sequence[JaxprEqn], values: dict[Any, Array], apply: Apply
) -> list[JaxprEqn]:
    """Adds to `values`, and returns the equations that still lack an operand."""
    waiting = []
    for equation in equations:
        if all(variable in values for variable in variables(equation.invars)):
            results = apply(equation, read(equation.invars, values))
            values.update(zip(equation.outvars, results, strict=True))
        else:
            waiting.append(equation)
    return waiting


def call(jaxpr: Any, operands: Sequence[Array], apply: Apply) -> list[Array]:
    """The results of `jaxpr`; `operands` are its constants, then its arguments."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))
    evaluate(jaxpr.eqns, values, apply)
    return read(jaxpr.outvars, values)


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def read(atoms: Sequence[Any], values: dict[Any, Array]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def inlining(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    """`as_traced`, with the functions under `jit` written out."""
    if equation.primitive.name != "jit":
        return as_traced(equation, operands)
    closed = equation.params["jaxpr"]
    return call(closed.jaxpr, [*closed.consts, *operands], inlining)
