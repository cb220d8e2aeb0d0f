"""Gives a hand-scheduled forward and backward pass every JAX transformation.

`jax.custom_vjp` would lose `jvp` and Hessians, and would fix the schedule before the platform is
known. Here the passes are primitives instead. They learn their `Target` when they are lowered.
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
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._types import Array, PyTree


class Target(NamedTuple):
    """What a pass is being lowered for; `mapped` says that it runs under `vmap`."""

    platform: str
    mapped: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One function of a pytree of arrays, in three forms.

    Attributes:
        plain: `operands -> results`, in ordinary JAX. It defines the other two.
        forward: `(target, operands, save) -> (results, saved)`. What is saved is opaque, but its
            types and meaning may not depend on the target.
        backward: `(target, operands, saved, cotangents) -> cotangents of operands`, with None for
            the operands that have no derivative.
        fold: Optionally `(operands, mapped) -> results or None`, a better way to run under `vmap`.
            `mapped` says which operands have a leading mapped axis.
    """

    plain: Callable[[PyTree], PyTree]
    forward: Callable[[Target, PyTree, bool], tuple[PyTree, PyTree]]
    backward: Callable[[Target, PyTree, PyTree, PyTree], PyTree]
    fold: Callable[[PyTree, PyTree], PyTree] | None = None

    def __call__(self, operands: PyTree) -> PyTree:
        def fast(target: Target, operands: PyTree) -> PyTree:
            return self.forward(target, operands, False)[0]

        return _Pass(fast, self.plain, program=self)(operands)

    def mapped(self) -> Program:
        """This program over a new leading axis of every operand."""

        def forward(target: Target, operands: PyTree, save: bool) -> PyTree:
            return jax.vmap(lambda a: self.forward(target._replace(mapped=True), a, save))(operands)

        def backward(target: Target, *arguments: PyTree) -> PyTree:
            return jax.vmap(functools.partial(self.backward, target._replace(mapped=True)))(
                *arguments
            )

        return Program(jax.vmap(self.plain), forward, backward)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pass:
    """`fast(target, operands)` when lowered, and `plain(operands)` when differentiated.

    `plain` may return fewer leaves than `fast`: the rest are saved values, without a derivative.
    """

    fast: Callable[[Target, PyTree], PyTree]
    plain: Callable[[PyTree], PyTree]
    program: Program | None = None

    def __call__(self, operands: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(operands)
        # Lowering for the default backend then finds this trace in the cache.
        traced = jax.jit(
            lambda target, *a: self.fast(target, structure.unflatten(a)), static_argnums=0
        )
        trace = traced.trace(Target(jax.default_backend()), *leaves)
        bound = _Bound(self, structure, traced, trace.out_tree, tuple(trace.jaxpr.out_avals))
        return trace.out_tree.unflatten(_pass_p.bind(*leaves, bound=bound))


@dataclasses.dataclass(frozen=True, eq=False)
class _Bound:
    """A pass together with the structure of its operands and results."""

    definition: _Pass
    operands: Any
    traced: Callable[..., PyTree]
    results: Any
    result_types: tuple[Any, ...]

    def fast(self, platform: str, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(self.traced(Target(platform), *leaves))

    def plain(self, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(self.definition.plain(self.operands.unflatten(leaves)))


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    return primitive


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _jvp_of(fn: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]) -> PyTree:
    """`jax.jvp` with respect to the arguments whose tangents are not symbolic zeros."""
    moving = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]
    return jax.jvp(
        _varying_only(fn, primals, moving),
        [primals[i] for i in moving],
        [tangents[i] for i in moving],
    )


def _varying_only(
    fn: Callable[..., Any], arguments: Sequence[Array], moving: Sequence[int]
) -> Callable[..., Any]:
    def partial(*values: Array) -> Any:
        replaced = dict(zip(moving, values, strict=True))
        return fn(*(replaced.get(i, argument) for i, argument in enumerate(arguments)))

    return partial


def _mapped_first(leaves: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    return [
        a if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(leaves, axes, strict=True)
    ]


# A pass.

_pass_p = _primitive("jaxrnn_pass")
_pass_p.def_impl(lambda *leaves, bound: bound.fast(jax.default_backend(), *leaves))
_pass_p.def_abstract_eval(lambda *_, bound: bound.result_types)


def _lower_pass(platform: str, context: Any, *values: Any, bound: _Bound) -> Any:
    return mlir.lower_fun(functools.partial(bound.fast, platform))(context, *values)


mlir.register_lowering(_pass_p, functools.partial(_lower_pass, "accelerator"))
mlir.register_lowering(_pass_p, functools.partial(_lower_pass, "cpu"), platform="cpu")


def _differentiate_pass(primals: Sequence[Array], tangents: Sequence[Any], *, bound: _Bound) -> Any:
    program = bound.definition.program
    if program is None:
        results = _pass_p.bind(*primals, bound=bound)
        moved = _jvp_of(bound.plain, primals, tangents)[1]
        return results, [*moved, *map(_zero_tangent, results[len(moved) :])]

    saving = _Pass(lambda target, operands: program.forward(target, operands, True), program.plain)
    results, saved = saving(bound.operands.unflatten(primals))
    moving = tuple(i for i, tangent in enumerate(tangents) if not _is_zero(tangent))
    known, known_structure = jax.tree.flatten((list(primals), saved))
    linear = _Linearization(bound, program, known_structure, moving)
    return jax.tree.leaves(results), _tangent_p.bind(
        *known, *(tangents[i] for i in moving), linear=linear
    )


def _zero_tangent(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def _map_pass(leaves: Sequence[Array], axes: Sequence[int | None], *, bound: _Bound) -> Any:
    definition, program = bound.definition, bound.definition.program
    leaves = _mapped_first(leaves, axes)
    operands = bound.operands.unflatten(leaves)
    in_axes = [None if axis is None else 0 for axis in axes]

    def over_axis(fn: Callable[[PyTree], PyTree], operands: PyTree) -> PyTree:
        mapped = jax.vmap(lambda *a: fn(bound.operands.unflatten(a)), tuple(in_axes))
        return mapped(*jax.tree.leaves(operands))

    if program is None:

        def fast(target: Target, operands: PyTree) -> PyTree:
            return over_axis(
                functools.partial(definition.fast, target._replace(mapped=True)), operands
            )

        results = _Pass(fast, functools.partial(over_axis, definition.plain))(operands)
    else:
        everywhere = over_axis(lambda same: same, operands)
        is_mapped = bound.operands.unflatten([axis is not None for axis in axes])
        results = program.fold and program.fold(operands, is_mapped)
        if results is None:
            results = program.mapped()(everywhere)
    results = jax.tree.leaves(results)
    return results, [0] * len(results)


ad.primitive_jvps[_pass_p] = _differentiate_pass
batching.primitive_batchers[_pass_p] = _map_pass


# The tangents of a program's results, linear in the tangents of its `moving` operands.


@dataclasses.dataclass(frozen=True, eq=False)
class _Linearization:
    bound: _Bound
    program: Program
    known: Any
    moving: tuple[int, ...]

    def split(self, leaves: Sequence[Any]) -> tuple[list[Array], PyTree, Sequence[Any]]:
        """`(primals, saved, tangents)`."""
        count = self.known.num_leaves
        return *self.known.unflatten(leaves[:count]), leaves[count:]

    def plain(self, *leaves: Array) -> list[Array]:
        primals, _, tangents = self.split(leaves)
        fn = _varying_only(self.bound.plain, primals, self.moving)
        return jax.jvp(fn, [primals[i] for i in self.moving], list(tangents))[1]


def _transpose_tangents(cotangents: Sequence[Any], *leaves: Any, linear: _Linearization) -> Any:
    bound, moving = linear.bound, linear.moving
    primals, saved, tangents = linear.split(leaves)

    def fast(target: Target, arguments: PyTree) -> list[Array]:
        primals, saved, cotangents = arguments
        pulled = linear.program.backward(
            target, bound.operands.unflatten(primals), saved, bound.results.unflatten(cotangents)
        )
        flat = bound.operands.flatten_up_to(pulled)
        return [flat[i] for i in moving]

    def plain(arguments: PyTree) -> list[Array]:
        primals, _, cotangents = arguments
        fn = _varying_only(bound.plain, primals, moving)
        pullback = jax.vjp(fn, *(primals[i] for i in moving))[1]
        return list(pullback(as_cotangents(cotangents, bound.result_types)))

    # Integer results have no cotangents, and their place-holders cannot be operands.
    given = [
        ad.instantiate_zeros(c) if jnp.issubdtype(kind.dtype, jnp.inexact) else None
        for c, kind in zip(cotangents, bound.result_types, strict=True)
    ]
    pulled = _Pass(fast, plain)((primals, saved, given))
    wanted = [
        c if ad.is_undefined_primal(t) else None for c, t in zip(pulled, tangents, strict=True)
    ]
    return [None] * linear.known.num_leaves + wanted


def as_cotangents(cotangents: PyTree, results: PyTree) -> PyTree:
    """Replaces each None by the empty cotangent that `jax.vjp` wants for an integer result."""
    leaves = jax.tree.leaves(results)
    return jax.tree.structure(cotangents, is_leaf=lambda c: c is None).unflatten(
        np.zeros(result.shape, jax.dtypes.float0) if cotangent is None else cotangent
        for cotangent, result in zip(
            jax.tree.leaves(cotangents, is_leaf=lambda c: c is None), leaves, strict=True
        )
    )


def _map_tangents(
    leaves: Sequence[Array], axes: Sequence[int | None], *, linear: _Linearization
) -> Any:
    results = jax.vmap(linear.plain, tuple(axes))(*leaves)
    return results, [0] * len(results)


_tangent_p = _primitive("jaxrnn_tangents")
_tangent_p.def_impl(lambda *leaves, linear: linear.plain(*leaves))
_tangent_p.def_abstract_eval(
    lambda *_, linear: [kind.to_tangent_aval() for kind in linear.bound.result_types]
)
mlir.register_lowering(_tangent_p, mlir.lower_fun(lambda *leaves, linear: linear.plain(*leaves)))
ad.primitive_jvps[_tangent_p] = lambda primals, tangents, *, linear: _jvp_of(
    linear.plain, primals, tangents
)
ad.primitive_transposes[_tangent_p] = _transpose_tangents
batching.primitive_batchers[_tangent_p] = _map_tangents
