"""Lets un-jitted calls reuse their compiled programs, and never with stale values."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxrnn._meshes import on_mesh_of
from jaxrnn._placement import is_staging
from jaxrnn._stateful import Snapshot
from jaxrnn._tracing import trace
from jaxrnn._types import PyTree


def call_compiled(fn: Callable[..., PyTree], module: Any, *args: PyTree, **fixed: Hashable) -> Any:
    """`fn(module, *args, **fixed)`, compiled once for all modules of one structure."""
    snapshot, options = Snapshot.of(module), tuple(fixed.items())
    try:
        result, changes = _by_structure(fn, options, snapshot, args)
    except _ReadsOtherArrays:
        return call_retraced(fn, module, *args, **fixed)
    snapshot.write(module, changes)
    return result


def call_retraced(fn: Callable[..., PyTree], module: Any, *args: Any, **fixed: Hashable) -> Any:
    """The same for a module or arguments that hold Python objects whose changes a cache misses."""
    snapshot = Snapshot.of(module)
    result, changes = call_cached(lambda: _call(fn, tuple(fixed.items()), snapshot, args))
    snapshot.write(module, changes)
    return result


def only_arrays(tree: PyTree) -> bool:
    """Whether `tree` may be traced. Python integers and flags may be meant as sizes or switches."""
    kinds = jax.Array | np.ndarray | np.generic | float
    return all(isinstance(leaf, kinds) for leaf in jax.tree.leaves(tree))


class _ReadsOtherArrays(Exception):
    """Part of the module reads arrays from elsewhere, whose old values a cache would keep."""


def _call(fn: Callable[..., PyTree], options: Any, snapshot: Snapshot, args: PyTree) -> PyTree:
    with on_mesh_of(args):
        return snapshot.call(lambda module: fn(module, *args, **dict(options)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _by_structure(fn: Callable[..., PyTree], options: Any, *arguments: PyTree) -> PyTree:
    traced, closure = trace(functools.partial(_call, fn, options), *arguments)
    if any(isinstance(value, jax.Array) for value in closure):
        raise _ReadsOtherArrays
    return traced(closure, *arguments)


def call_cached(fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`fn(*arguments)`, compiled only if no earlier call came to the same program.

    A cache keyed by the function would miss every new lambda, and would keep stale parameters for
    an old one. So each call is traced, and the key is the program that it lowers to.
    """

    def on_mesh(*arguments: PyTree) -> PyTree:
        with on_mesh_of(arguments):
            return fn(*arguments)

    if is_staging():
        return on_mesh(*arguments)
    traced, closure = trace(on_mesh, *arguments)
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
