"""Differentiates a loop over any step so that a kernel's gradient is one product, after the loop.

JAX adds a whole kernel's gradient at every step. Here the kernel is held fixed in the loop, and a
zero is added to its product instead. The tangents of those zeros, for all steps at once, are the
other operands times the kernel's tangent.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._tracing import Traced, restricted, trace
from jaxrnn._types import Array, PyTree, is_static
from jaxrnn.engines._interpreter import as_traced, call, evaluate, inlining, variables
from jaxrnn.engines._reverse_mode import with_reverse_mode

_MOST_BYTES = 32 * 2**20  # Of the products' cotangents, which are kept for all steps.
# What a step may make its kernel with. Anything else might, say, clip each step's gradient.
_MAKES_KERNELS = frozenset({
    "add", "broadcast_in_dim", "concatenate", "convert_element_type", "div", "mul", "reduce_sum",
    "reshape", "rsqrt", "select_n", "slice", "split", "sqrt", "square", "squeeze", "sub",
    "transpose",
})  # fmt: skip


def deferring(
    scan: Callable[..., PyTree],
    body: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    state: PyTree,
    by_time: PyTree,
    *,
    reverse: bool,
) -> tuple[PyTree, PyTree]:
    """`scan(body, state, by_time, reverse=reverse)`, which must give what `lax.scan` gives."""
    now = jax.tree.map(lambda leaf: leaf[0], by_time)
    traced, closure = trace(body, state, now)
    results = scan(functools.partial(traced, closure), state, by_time, reverse=reverse)
    if traced.jaxpr.effects or not _on_a_cpu_without_mesh((closure, state, by_time)):
        return results
    flat = jax.make_jaxpr(lambda *leaves: call(traced.jaxpr, leaves, inlining))(
        *jax.tree.leaves((closure, state, now))
    )
    steps = len(jax.tree.leaves(by_time)[0])
    products, kernels = _deferrable(flat, closure, steps)
    if not products:
        return results
    operands = kernels, closure, state, by_time
    loop = _Loop(traced, flat, products, jax.tree.structure(operands), steps, reverse)
    return with_reverse_mode(results, operands, loop.plain, loop.linearize)


def _on_a_cpu_without_mesh(operands: PyTree) -> bool:
    """The gain is measured only there."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    meshes.append(jax.sharding.get_abstract_mesh())
    return jax.default_backend() == "cpu" and all(mesh.empty for mesh in meshes)


class _Product(NamedTuple):
    """A matrix product whose operand number `side`, the kernel, is the same at every step."""

    equation: JaxprEqn
    side: int

    @property
    def factor(self) -> Any:
        return self.equation.invars[1 - self.side]

    @property
    def type(self) -> Any:
        return self.equation.outvars[0].aval

    @property
    def has_few_rows(self) -> bool:
        """With more, a step's own gradient is as fast as its share of a large product."""
        contracted, batch = (a[1 - self.side] for a in self.equation.params["dimension_numbers"])
        sizes = dict(enumerate(self.factor.aval.shape))
        rows = math.prod(size for axis, size in sizes.items() if axis not in (*contracted, *batch))
        return rows**2 <= 2 * math.prod(sizes[axis] for axis in contracted)

    def of(self, factor: Array, kernel: Array) -> Array:
        return as_traced(self.equation, [factor, kernel] if self.side else [kernel, factor])[0]


def _is_wide(equation: Any) -> bool:
    """Whether it has no short floats, in which a sum over all steps might overflow."""
    types = (atom.aval.dtype for atom in (*equation.invars, *equation.outvars))
    return not any(jnp.issubdtype(t, jnp.floating) and t.itemsize < 4 for t in types)


def _deferrable(
    body: ClosedJaxpr, closure: list[Array], steps: int
) -> tuple[list[_Product], list[Array]]:
    """The products that gain from it, and their kernels."""
    jaxpr, products, kernels, room = body.jaxpr, [], [], _MOST_BYTES
    fixed = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*body.consts, *closure], strict=False))
    makers = (equation for equation in jaxpr.eqns if equation.primitive.name in _MAKES_KERNELS)
    evaluate([e for e in makers if _is_wide(e)], fixed, as_traced)
    for equation in jaxpr.eqns:
        found = [operand for operand in variables(equation.invars) if operand in fixed]
        if equation.primitive.name != "dot_general" or len(found) != 1 or not _is_wide(equation):
            continue
        product = _Product(equation, equation.invars.index(found[0]))
        size = steps * product.type.size * product.type.dtype.itemsize
        if is_static(size, *product.factor.aval.shape) and product.has_few_rows and size <= room:
            products.append(product)
            kernels.append(fixed[found[0]])
            room -= size
    return products, kernels


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A scan over the leaves of `(kernels, closure, state, by_time)`. `flat` is `body`, inlined."""

    body: Traced
    flat: ClosedJaxpr
    products: list[_Product]
    operands: Any
    steps: int
    reverse: bool

    def plain(self, *leaves: Array) -> PyTree:
        _, closure, state, by_time = self.operands.unflatten(leaves)
        return lax.scan(functools.partial(self.body, closure), state, by_time, reverse=self.reverse)

    def linearize(self, leaves: list[Array], moving: list[int]) -> tuple[list[Array], Any] | None:
        deferred = {i: self.products[i] for i in moving if i < len(self.products)}
        if not deferred:
            return None
        others = moving[len(deferred) :]
        operands_with = restricted(lambda *every: self.operands.unflatten(every), leaves, others)

        def run(zeros: dict[int, Array], values: list[Array]) -> PyTree:
            kernels, closure, state, by_time = operands_with(*values)
            step = functools.partial(self._step, kernels, closure)
            state, (made, factors) = lax.scan(step, state, (by_time, zeros), reverse=self.reverse)
            return jax.tree.leaves((state, made)), factors

        def tangents(through_loop: Any, factors: list[Array], *given: Array) -> list[Array]:
            saved = dict(zip(self._factors(deferred), factors, strict=True))
            addends = {
                i: jax.vmap(product.of, (0, None))(saved[product.factor], kernel)
                for (i, product), kernel in zip(deferred.items(), given, strict=False)
            }
            return through_loop(addends, list(given[len(deferred) :]))

        types = {i: product.type for i, product in deferred.items()}
        zeros = {i: jnp.zeros((self.steps, *t.shape), t.dtype) for i, t in types.items()}
        results, through_loop, factors = jax.linearize(
            run, zeros, [leaves[i] for i in others], has_aux=True
        )
        return results, jax.tree_util.Partial(tangents, through_loop, factors)

    def _step(self, kernels: list[Array], closure: list[Array], state: PyTree, now: PyTree) -> Any:
        (now, zeros), factors = now, {}
        positions = {id(self.products[i].equation): i for i in zeros}

        def apply(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
            if (i := positions.get(id(equation))) is None:
                return as_traced(equation, operands)
            product = self.products[i]
            factor = factors[product.factor] = operands[1 - product.side]
            return [product.of(factor, kernels[i]) + zeros[i]]

        operands = [*self.flat.consts, *jax.tree.leaves((closure, state, now))]
        state, outputs = self.body.results.unflatten(call(self.flat.jaxpr, operands, apply))
        return state, (outputs, [factors[name] for name in self._factors(zeros)])

    def _factors(self, positions: Iterable[int]) -> list[Any]:
        """Each once, since gates often share theirs."""
        return list(dict.fromkeys(self.products[i].factor for i in positions))
