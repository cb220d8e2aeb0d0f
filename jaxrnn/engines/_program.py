"""Gives a hand-scheduled forward and backward pass every JAX transformation.

`jax.custom_vjp` would lose `jvp` and Hessians, and would fix the schedule before the platform is
known. Here the passes are primitives instead, which learn their `Target` when they are lowered.
Reverse mode runs the backward pass, as the transpose of a linear primitive; every other
derivative differentiates the program's plain definition.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._tracing import restricted
from jaxrnn._types import Array, PyTree, is_inexact
from jaxrnn.engines._linear import linear_call, nonzero


class Target(NamedTuple):
    """What a pass is being lowered for; `mapped` says that it runs under `vmap`."""

    on_cpu: bool
    mapped: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One function of a pytree of arrays, in three forms. None may close over traced values.

    Attributes:
        plain: `operands -> results`, in ordinary JAX. It defines the other two.
        forward: `(target, operands, save) -> (results, saved)`. What is saved is opaque, but its
            types and meaning may not depend on the target.
        backward: `(target, operands, saved, cotangents) -> cotangents of operands`. None stands
            for the cotangent of an integer, or of an operand that has no derivative.
        fold: Optionally `(operands, mapped) -> results or None`, a better way to run under `vmap`.
            `mapped` says which operands have a leading mapped axis.
    """

    plain: Callable[[PyTree], PyTree]
    forward: Callable[[Target, PyTree, bool], tuple[PyTree, PyTree]]
    backward: Callable[[Target, PyTree, PyTree, PyTree], PyTree]
    fold: Callable[[PyTree, PyTree], PyTree] | None = None

    def __call__(self, operands: PyTree) -> PyTree:
        return _call(lambda t, a: self.forward(t, a, False)[0], self.plain, operands, program=self)

    def mapped(self) -> Program:
        """This program over a new leading axis of every operand."""

        def forward(target: Target, operands: PyTree, save: bool) -> PyTree:
            return jax.vmap(lambda a: self.forward(target._replace(mapped=True), a, save))(operands)

        def backward(target: Target, *arguments: PyTree) -> PyTree:
            return jax.vmap(lambda a: self.backward(target._replace(mapped=True), *a))(arguments)

        return Program(jax.vmap(self.plain), forward, backward)


def shortcut(
    fast: Callable[[Target, PyTree], PyTree], plain: Callable[[PyTree], PyTree], operands: PyTree
) -> PyTree:
    """`fast(target, operands)`, while every derivative runs `plain` in its place.

    `jax.custom_jvp` would mix up the axes of results that `vmap` lays out differently for the two.
    Neither may close over traced values. Their effects are hidden from JAX.
    """
    return _call(fast, plain, operands)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Pass:
    """`fast` when it is lowered, and `plain` when it is differentiated.

    Both functions take flat operands. `plain` omits the saved values that end `fast`'s results.
    A pass with a `program` is that program's whole call, and differentiates into its two passes.
    """

    fast: Callable[..., PyTree]
    plain: Callable[..., PyTree]
    program: Program | None
    operands: Any
    results: Any
    result_types: tuple[Any, ...]

    def plain_in(self, primals: Sequence[Array], moving: Sequence[int]) -> Callable[..., Any]:
        """`(inexact results, all results)` of `plain`, as a function of the `moving` operands."""

        def fn(*leaves: Array) -> tuple[list[Array], list[Array]]:
            results = jax.tree.leaves(self.plain(*leaves))
            return list(filter(is_inexact, results)), results

        return restricted(fn, primals, moving)

    def fill(self, derivatives: Sequence[Any], blank: Callable[[Any], Any]) -> list[Any]:
        """One entry for each result: `derivatives` in turn at the inexact ones, else blanks."""
        rest = list(derivatives)
        return [rest.pop(0) if rest and is_inexact(t) else blank(t) for t in self.result_types]


def _call(
    fast: Callable[[Target, PyTree], PyTree],
    plain: Callable[[PyTree], PyTree],
    operands: PyTree,
    *,
    program: Program | None = None,
) -> PyTree:
    leaves, structure = jax.tree.flatten(operands)
    # Under jit, so that lowering for the default backend finds this trace in the cache.
    cached = jax.jit(lambda target, *a: fast(target, structure.unflatten(a)), static_argnums=0)
    trace = cached.trace(_default_target(), *leaves)
    definition = _Pass(
        cached,
        lambda *a: plain(structure.unflatten(a)),
        program,
        structure,
        trace.out_tree,
        tuple(trace.jaxpr.out_avals),
    )
    return trace.out_tree.unflatten(_pass_p.bind(*leaves, definition=definition))


def _default_target() -> Target:
    return Target(jax.default_backend() == "cpu")


def _run_pass(target: Target, *leaves: Array, definition: _Pass) -> list[Array]:
    return jax.tree.leaves(definition.fast(target, *leaves))


def _differentiate_pass(
    primals: Sequence[Array], tangents: Sequence[Any], *, definition: _Pass
) -> Any:
    moving, tangents = nonzero(tangents)
    if (program := definition.program) is None:
        fn = definition.plain_in(primals, moving)
        _, moved, results = jax.jvp(fn, [primals[i] for i in moving], tangents, has_aux=True)
        if len(results) < len(definition.result_types):
            results = _pass_p.bind(*primals, definition=definition)
    else:
        operands = definition.operands.unflatten(primals)
        results, saved = _call(lambda t, a: program.forward(t, a, True), program.plain, operands)
        moved = linear_call(
            functools.partial(_push, definition, moving),
            functools.partial(_pull, definition, moving),
            (list(primals), saved),
            tangents,
            [t.to_tangent_aval() for t in definition.result_types if is_inexact(t)],
        )
    return jax.tree.leaves(results), definition.fill(moved, lambda t: ad.Zero(t.to_tangent_aval()))


def _push(call: _Pass, moving: list[int], known: PyTree, tangents: list[Array]) -> list[Array]:
    """The tangents of a program's results, from those of its `moving` operands."""
    primals, _ = known
    fn = call.plain_in(primals, moving)
    return jax.jvp(fn, [primals[i] for i in moving], tangents, has_aux=True)[1]


def _pull(call: _Pass, moving: list[int], known: PyTree, cotangents: list[Any]) -> list[Array]:
    """The transpose of `_push`: the backward pass."""

    def fast(target: Target, arguments: PyTree) -> list[Array]:
        primals, saved, cotangents = arguments
        cotangents = call.results.unflatten(call.fill(cotangents, lambda _: None))
        assert call.program is not None
        pulled = call.program.backward(target, call.operands.unflatten(primals), saved, cotangents)
        return [call.operands.flatten_up_to(pulled)[i] for i in moving]

    def plain(arguments: PyTree) -> list[Array]:
        primals, _, cotangents = arguments
        fn = call.plain_in(primals, moving)
        pull = jax.vjp(fn, *(primals[i] for i in moving), has_aux=True)[1]
        return list(pull(cotangents))

    return _call(fast, plain, (*known, list(map(ad.instantiate_zeros, cotangents))))


def _map_pass(leaves: Sequence[Array], axes: Sequence[int | None], *, definition: _Pass) -> Any:
    leaves = [a if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(leaves, axes, strict=True)]
    over_axis = functools.partial(jax.vmap, in_axes=tuple(None if i is None else 0 for i in axes))
    if (program := definition.program) is None:

        def fast(target: Target, leaves: list[Array]) -> PyTree:
            return over_axis(lambda *a: definition.fast(target._replace(mapped=True), *a))(*leaves)

        results = _call(fast, lambda leaves: over_axis(definition.plain)(*leaves), leaves)
    else:
        unflatten = definition.operands.unflatten
        mapped = unflatten([axis is not None for axis in axes])
        results = program.fold and program.fold(unflatten(leaves), mapped)
        if results is None:
            results = program.mapped()(over_axis(lambda *a: unflatten(a))(*leaves))
    results = jax.tree.leaves(results)
    return results, [0] * len(results)


_pass_p = Primitive("jaxrnn_pass")
_pass_p.multiple_results = True
_pass_p.def_impl(lambda *leaves, **params: _run_pass(_default_target(), *leaves, **params))
_pass_p.def_abstract_eval(lambda *_, definition: definition.result_types)
mlir.register_lowering(_pass_p, mlir.lower_fun(functools.partial(_run_pass, Target(False))))
mlir.register_lowering(_pass_p, mlir.lower_fun(functools.partial(_run_pass, Target(True))), "cpu")
ad.primitive_jvps[_pass_p] = _differentiate_pass
batching.primitive_batchers[_pass_p] = _map_pass
