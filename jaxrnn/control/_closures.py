"""Makes explicit what a user's function closes over, such as a module's parameters."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import ad

from jaxrnn._placement import is_staging
from jaxrnn._types import Array, PyTree


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function traced once, and called as `traced(closure, *arguments)`."""

    jaxpr: Any
    results: Any

    def __call__(self, closure: list[Array], *arguments: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(self.jaxpr, closure, *jax.tree.leaves(arguments))
        return self.results.unflatten(leaves)

    def blank_results(self) -> PyTree:
        """Zeros of the results' types."""
        return self.results.unflatten(ad.zeros_like_aval(v.aval) for v in self.jaxpr.outvars)


def trace(fn: Callable[..., PyTree], *arguments: PyTree) -> tuple[Traced, list[Array]]:
    """`fn` for arguments like these, and the arrays that it closes over."""
    # JAX remembers the trace of a function, although what it closes over may have changed.
    closed, results = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*arguments)
    return Traced(closed.jaxpr, jax.tree.structure(results)), list(closed.consts)


def call_cached(fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`fn(*arguments)`, compiled only if no earlier call came to the same program.

    A cache keyed by the function would miss every new lambda, and would keep stale parameters for
    an old one. So each call is traced, and the key is the program that it lowers to.
    """
    if is_staging():
        return fn(*arguments)
    traced, closure = trace(fn, *arguments)
    compiled = jax.jit(lambda closure, leaves: jax.tree.leaves(traced(closure, leaves)))
    operands = closure, jax.tree.leaves(arguments)
    # The text shows neither custom derivatives nor which Python function a callback runs.
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands)):
        text = compiled.lower(*operands).as_text()
        if "callback" not in text:
            types = tuple(map(jax.typeof, jax.tree.leaves(operands)))
            digest = hashlib.sha256(text.encode()).digest()
            compiled = _first_with(digest, types, len(closure)).setdefault("function", compiled)
    return traced.results.unflatten(compiled(*operands))


@functools.lru_cache(maxsize=64)
def _first_with(*key: Any) -> dict[str, Callable[..., PyTree]]:
    return {}
