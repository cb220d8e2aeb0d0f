"""A linear function with a transpose of its own. All other transformations see its definition."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._tracing import restricted
from jaxrnn._types import Array, PyTree, is_inexact


def linear_call(
    plain: Callable[[PyTree, list[Array]], list[Array]],
    transpose: Callable[[PyTree, list[Any]], Sequence[Array]],
    known: PyTree,
    tangents: Sequence[Array],
    result_types: Sequence[Any],
) -> list[Array]:
    """`plain(known, tangents)`, which is linear in `tangents`.

    `transpose(known, cotangents)` gets `ad.Zero` for an unused result. Neither function may close
    over traced values.
    """
    leaves, structure = jax.tree.flatten(known)
    linear = _Linear(plain, transpose, structure, tuple(result_types))
    return _linear_p.bind(*leaves, *tangents, linear=linear)


def nonzero(tangents: Sequence[Any]) -> tuple[list[int], list[Array]]:
    """The positions and values of the tangents that are not symbolic zeros."""
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(t)]
    return moving, [tangents[i] for i in moving]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Linear:
    plain: Callable[[PyTree, list[Array]], list[Array]]
    transpose: Callable[[PyTree, list[Any]], Sequence[Array]]
    known: Any
    result_types: tuple[Any, ...]

    def split(self, leaves: Sequence[Any]) -> tuple[PyTree, list[Any]]:
        """`(known, tangents)`."""
        count = self.known.num_leaves
        return self.known.unflatten(leaves[:count]), list(leaves[count:])


def _run(*leaves: Array, linear: _Linear) -> list[Array]:
    return linear.plain(*linear.split(leaves))


def _transpose(cotangents: list[Any], *leaves: Any, linear: _Linear) -> Any:
    known, tangents = linear.split(leaves)
    pairs = zip(linear.transpose(known, cotangents), tangents, strict=True)
    wanted = [c if ad.is_undefined_primal(tangent) else None for c, tangent in pairs]
    return [None] * linear.known.num_leaves + wanted


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving, tangents = nonzero(tangents)
    fn = restricted(functools.partial(_run, **params), primals, moving)
    return jax.jvp(fn, [primals[i] for i in moving], tangents)


def _map(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*leaves)
    return results, [0] * len(results)


_linear_p = Primitive("jaxrnn_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(lambda *_, linear: linear.result_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run))
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _map
