"""Gives results that ordinary JAX computed another reverse-mode derivative, and nothing else.

The primitive is the identity, so checks and mapped axes stay those of the results. Under `vmap` it
drops out. `jax.custom_jvp` would run its rule there, and mix up axes that the two lay out
differently.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._tracing import restricted
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._linear import linear_call, nonzero

# `(leaves of the operands, positions of the moving ones) -> (leaves of the results, linear map)`,
# or None to keep JAX's derivative. The map is a pytree, and takes tangents to those of all results.
Linearize = Callable[[list[Array], list[int]], tuple[list[Array], Any] | None]


def with_reverse_mode(
    results: PyTree, operands: PyTree, plain: Callable[..., PyTree], linearize: Linearize
) -> PyTree:
    """`results`, which `plain` gives for the leaves of `operands`.

    Neither function may close over traced values, nor have effects.
    """
    leaves, structure = jax.tree.flatten(results)
    rule = _Rule(len(leaves), plain, linearize)
    return structure.unflatten(_results_p.bind(*leaves, *jax.tree.leaves(operands), rule=rule))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Rule:
    count: int
    plain: Callable[..., PyTree]
    linearize: Linearize


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, rule: _Rule) -> Any:
    operands, ordinary = list(primals[rule.count :]), list(tangents[: rule.count])
    moving, given = nonzero(tangents[rule.count :])
    moved, _ = nonzero(ordinary)
    if not moved or (found := rule.linearize(operands, moving)) is None:
        return primals[: rule.count], ordinary
    results, linear_map = found

    def push(known: PyTree, given: list[Array]) -> list[Array]:
        """Forward mode has no use for what the linear map keeps of every step."""
        fn = restricted(rule.plain, known[0], moving)
        pushed = jax.tree.leaves(jax.jvp(fn, [known[0][i] for i in moving], given)[1])
        return [pushed[i] for i in moved]

    def pull(known: PyTree, cotangents: list[Any]) -> list[Array]:
        """Leaves out the results that nothing uses, whose derivatives may be infinite."""
        (operands, linear_map), (used, cotangents) = known, nonzero(cotangents)

        def of_used(*given: Array) -> list[Array]:
            pushed = linear_map(*given)
            return [pushed[moved[i]] for i in used]

        return jax.linear_transpose(of_used, *(operands[i] for i in moving))(cotangents)

    types = [jax.typeof(ordinary[i]) for i in moved]
    pushed = linear_call(push, pull, (operands, linear_map), given, types)
    own = dict(zip(moved, pushed, strict=True))
    return results, [own.get(i, tangent) for i, tangent in enumerate(ordinary)]


def _results(*leaves: Any, rule: _Rule) -> Sequence[Any]:
    return leaves[: rule.count]


def _map(leaves: Sequence[Array], axes: Sequence[int | None], *, rule: _Rule) -> Any:
    return leaves[: rule.count], axes[: rule.count]


def _transpose(cotangents: Sequence[Any], *leaves: Any, rule: _Rule) -> list[Any]:
    pairs = zip(cotangents, leaves, strict=False)
    wanted = [c if ad.is_undefined_primal(leaf) else None for c, leaf in pairs]
    return wanted + [None] * (len(leaves) - rule.count)


_results_p = Primitive("jaxrnn_results")
_results_p.multiple_results = True
_results_p.def_impl(_results)
_results_p.def_abstract_eval(_results)
mlir.register_lowering(_results_p, lambda _, *leaves, rule: _results(*leaves, rule=rule))
ad.primitive_jvps[_results_p] = _differentiate
ad.primitive_transposes[_results_p] = _transpose
batching.primitive_batchers[_results_p] = _map
