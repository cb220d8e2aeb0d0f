"""Makes explicit what a function closes over, such as a module's parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from jaxrnn._types import Array, PyTree


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function traced once, and called as `traced(closure, *arguments)`."""

    jaxpr: Any
    results: Any

    def __call__(self, closure: list[Array], *arguments: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(self.jaxpr, closure, *jax.tree.leaves(arguments))
        return self.results.unflatten(leaves)

    @property
    def must_stay_visible(self) -> bool:
        """Whether a primitive would break an effect: a check, an order, a named axis of `vmap`."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        effects = {e for e in self.jaxpr.effects if getattr(e, "name", None) not in manual}
        return bool(effects and effects - jax.make_jaxpr(_effects_that_survive)().effects)

    def result_types(self) -> PyTree:
        return self.results.unflatten(v.aval for v in self.jaxpr.outvars)

    def blank_results(self) -> PyTree:
        """Zeros of the results' types."""
        return jax.tree.map(zeros_of_type, self.result_types())


def _effects_that_survive() -> None:
    """JAX has no public names for these."""
    jax.new_ref(0.0)[...]
    jax.debug.callback(lambda: None)
    io_callback(lambda: None, None)


def zeros_of_type(kind: Any) -> Array:
    """Zeros with the dtype, sharding and manual axes that `jax.typeof` gave."""
    if jnp.issubdtype(kind.dtype, jax.dtypes.prng_key):
        # JAX's zeros for a key are those of its tangent. The flags carry the sharding.
        keys = jnp.zeros(kind.shape, kind.dtype)
        return jnp.where(zeros_of_type(kind.update(dtype=jnp.dtype(bool))), keys, keys)
    return ad.zeros_like_aval(kind)


def trace(fn: Callable[..., PyTree], *arguments: PyTree) -> tuple[Traced, list[Array]]:
    """`fn` for arguments like these, and the arrays that it closes over."""
    # JAX remembers the trace of a function, although what it closes over may have changed.
    closed, results = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*arguments)
    # From jax 0.11 a jaxpr holds its constants, which would leak tracers into JAX's caches.
    blanked = ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts))
    return Traced(blanked.jaxpr, jax.tree.structure(results)), list(closed.consts)


def restricted(
    fn: Callable[..., Any], arguments: Sequence[Array], moving: Sequence[int]
) -> Callable[..., Any]:
    """`fn` as a function of the `moving` arguments, with the others held."""

    def partial(*values: Array) -> Any:
        replaced = dict(zip(moving, values, strict=True))
        return fn(*(replaced.get(i, argument) for i, argument in enumerate(arguments)))

    return partial
