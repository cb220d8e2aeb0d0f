"""Makes the carry that a step returns agree with the one that it was given, as loops require."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._masking import where
from jaxrnn._stateful import Changes, Snapshot
from jaxrnn._tracing import trace
from jaxrnn._types import Array, PyTree, promote, shapes_of


def in_container_of(carry: PyTree, new: PyTree) -> PyTree:
    """`new` with the structure of `carry`: a list, a tuple and an `LSTMState` may stand in."""
    old_leaves, structure = jax.tree.flatten(carry)
    new_leaves = jax.tree.leaves(new)
    if list(map(jnp.shape, old_leaves)) != list(map(jnp.shape, new_leaves)):
        raise ValueError(
            f"The step was given a carry of shape {shapes_of(carry)} and returned one of shape "
            f"{shapes_of(new)}. Pass an initial carry of the shape that the step returns."
        )
    return structure.unflatten(new_leaves)


def widen(tree: PyTree, other: PyTree) -> PyTree:
    """The values of `tree`, in types that also hold `other`: dtype, sharding and manual axes."""

    def widen_leaf(leaf: Array, model: Array) -> Array:
        if jax.typeof(leaf) == jax.typeof(model):
            return leaf
        kind, wanted = jax.typeof(leaf), jax.typeof(model)
        if kind.dtype != wanted.dtype:
            dtype = promote(kind.dtype, wanted.dtype)
            if kind.weak_type and jnp.isdtype(wanted.dtype, "real floating"):
                dtype = wanted.dtype  # A Python number takes the precision of the step.
            leaf, model = jnp.asarray(leaf).astype(dtype), jnp.asarray(model).astype(dtype)
        return where(jnp.array(True), leaf, jnp.zeros_like(model))

    return jax.tree.map(widen_leaf, tree, other)


def _settle(probe: Callable[[PyTree], tuple[PyTree, Any]], carry: PyTree) -> tuple[PyTree, Any]:
    """Widens `carry` until `probe(carry) -> (new carry, extra)` keeps its types, as loops need."""
    while True:
        new, extra = probe(carry)
        before, carry = jax.tree.map(jax.typeof, carry), widen(carry, new)
        if before == jax.tree.map(jax.typeof, carry):
            return carry, extra


def loop_state(
    probe: Callable[[PyTree], PyTree], carry: PyTree, snapshot: Snapshot
) -> tuple[PyTree, Changes]:
    """The first `(carry, changes)` of a loop whose body maps that pair as `probe` does."""
    if jax.config.values["jax_disable_jit"]:
        return carry, {}  # A Python loop needs no fixed types.
    # Traced rather than run, so that the step's side effects do not happen.
    carry, changing = _settle(lambda carry: trace(probe, (carry, {}))[0].blank_results(), carry)
    return carry, {index: widen(snapshot.leaves[index], new) for index, new in changing.items()}


def trace_body(body: Callable[[PyTree], PyTree], carry: PyTree) -> tuple[PyTree, Any]:
    """`carry` in the types that `body(carry) -> (carry, outputs)` keeps, and `trace` for those."""

    def probe(carry: PyTree) -> tuple[PyTree, Any]:
        traced, closure = trace(body, carry)
        return traced.blank_results()[0], (traced, closure)

    return _settle(probe, carry)
