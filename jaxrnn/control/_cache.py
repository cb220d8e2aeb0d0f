"""Spares un-jitted calls a compilation, although their callbacks may be new objects each time."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax

from jaxrnn._placement import is_staging
from jaxrnn._tracing import trace
from jaxrnn._types import PyTree


def call_cached(fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`fn(*arguments)`, compiled only if no earlier call came to the same program.

    A cache keyed by the function would miss every new lambda, and would keep stale parameters for
    an old one. So each call is traced, and the key is the program that it lowers to.
    """
    if is_staging():
        return fn(*arguments)
    traced, closure = trace(fn, *arguments)
    compiled: Any = jax.jit(lambda closure, leaves: jax.tree.leaves(traced(closure, leaves)))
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
