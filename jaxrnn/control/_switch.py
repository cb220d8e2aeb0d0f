"""A branch for each example."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._cached_calls import call_cached
from jaxrnn._checks import as_array, known_parts
from jaxrnn._loop_types import widen
from jaxrnn._masking import select
from jaxrnn._tracing import Traced, trace
from jaxrnn._types import Array, PyTree, shapes_of
from jaxrnn.control._examples import as_batch, placed_alike
from jaxrnn.control._lockstep import anyone, borrow_unless

Branch = Callable[..., PyTree]


def switch(index: Any, branches: Sequence[Branch], *operands: PyTree) -> PyTree:
    """Returns `branches[index](*operands)` for each example.

    A branch that would give NaN on an example that does not take it harms no value and no
    gradient. A branch costs as much as for the whole batch if any example takes it, else nothing.

    Args:
        index: Integers or bools `[batch]`; or one of them, inside a callback of `scan` or
            `while_loop` or under `jax.vmap`. An index out of range is an error if it is concrete
            and is clamped if it is traced.
        branches: Functions of one example, whose results agree in structure and shape. They may
            close over modules and arrays, and gradients reach those.
        *operands: Pytrees of arrays `[batch, ...]`, in which a scalar stands for all examples.
            With a single index they are one example's.

    Example:
        >>> x = jnp.array([4.0, -9.0])
        >>> jaxrnn.switch(x > 0, [jnp.negative, jnp.sqrt], x).tolist()
        [2.0, 9.0]
    """
    branches = tuple(branches)
    if not branches or not all(map(callable, branches)):
        raise TypeError(f"branches must be a sequence of one or more functions, not {branches}.")

    def run(index: Array, operands: PyTree) -> PyTree:
        index, one_example = jnp.asarray(index), functools.partial(_switch_one, branches)
        if index.ndim == 0:
            return one_example(index, operands)
        operands = as_batch("operands", operands, index.shape[0])
        return jax.vmap(one_example)(*placed_alike((index, operands)))

    return call_cached(run, _checked_index(index, len(branches)), operands)


def _checked_index(index: Any, count: int) -> Any:
    index = as_array(index)
    if index.ndim > 1 or not jnp.isdtype(index.dtype, ("integral", "bool")):
        raise ValueError(
            f"index must be one integer or bool for each example, of shape () or [batch], but is "
            f"{index.dtype} of shape {index.shape}."
        )
    for values in known_parts(index):
        if (wrong := values[(values < 0) | (values >= count)]).size:
            raise ValueError(
                f"index holds {wrong[0]}, but {count} branches are numbered 0 to {count - 1}."
            )
    return index


def _switch_one(branches: tuple[Branch, ...], index: Array, operands: PyTree) -> PyTree:
    index = jnp.clip(index.astype(jnp.int32), 0, len(branches) - 1)
    operands = jax.tree.map(jnp.asarray, operands)
    result = _run_if(index == 0, *trace(branches[0], *operands), operands)
    for number, branch in enumerate(branches[1:], 1):
        taken = index == number
        outputs = _run_if(taken, *trace(branch, *operands), operands)
        if shapes_of(outputs) != shapes_of(result):
            raise ValueError(
                f"Branch {number} returns {shapes_of(outputs)} for one example, but branch 0 "
                f"returns {shapes_of(result)}. Give all results the same structure and shapes."
            )
        result = select(taken, widen(outputs, result), widen(result, outputs))
    return result


def _run_if(taken: Array, branch: Traced, closure: list[Array], operands: PyTree) -> PyTree:
    arguments = borrow_unless(taken, (closure, operands))
    return lax.cond(anyone(taken), branch, lambda *_: branch.blank_results(), *arguments)
