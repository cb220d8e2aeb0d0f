"""Lets examples that run in lockstep, under `vmap` or `shard_map`, share one real condition.

Under `vmap`, `lax.cond` runs both branches and gives each example its own copy of the parameters.
Instead, work is skipped when no example needs it. Otherwise all examples do it, and those that do
not need it compute on the operands of one that does, so that they make no NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn._masking import select, stand_ins, zero_skipped
from jaxrnn._meshes import shards_must_agree, varying_axes
from jaxrnn._types import Array, PyTree


def anyone(flags: Array) -> Array:
    """Whether any flag holds, here or for any example of an enclosing `vmap` or `shard_map`."""
    return _anyone_p.bind(_on_any_shard(flags.any()))


def borrow_unless(needed: Array, tree: PyTree) -> PyTree:
    """`tree` if the scalar `needed` holds, else that of an example for which it does.

    Leaves that all examples share stay shared. No gradient flows through what is borrowed.
    """
    somewhere = _on_any_shard(needed)

    def borrow(leaf: Array) -> Array:
        if jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
            return leaf
        return _borrow_p.bind(somewhere, _borrow_across_shards(needed, leaf), tangent=False)

    return jax.tree.map(borrow, tree)


def _differing_axes(leaf: Array) -> tuple[str, ...]:
    manual = jax.typeof(leaf).sharding.mesh.manual_axes
    # With check_vma=False no type varies, not even that of the shard's index.
    untracked = shards_must_agree(leaf) and not varying_axes(lax.axis_index(manual))
    return manual if untracked else varying_axes(leaf)


def _on_any_shard(flag: Array) -> Array:
    # Shards that disagreed would wait for ever at a collective, such as a parameter's gradient.
    axes = _differing_axes(flag)
    return lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag


def _borrow_across_shards(needed: Array, leaf: Array) -> Array:
    axes = tuple(axis for axis in _differing_axes(needed) if axis in _differing_axes(leaf))
    if not axes:
        return leaf
    rank = lax.axis_index(axes)
    donor = rank == lax.pmax(jnp.where(needed, rank, -1), axes)
    lent = lax.psum(zero_skipped(donor, lax.stop_gradient(leaf)), axes)
    return select(needed, leaf, lent.astype(leaf.dtype))


# Both primitives are the identity until they are mapped.

_anyone_p = Primitive("jaxrnn_anyone")
_borrow_p = Primitive("jaxrnn_borrow")
for _primitive in (_anyone_p, _borrow_p):
    _primitive.def_impl(lambda *operands, **_: operands[-1])
    _primitive.def_abstract_eval(lambda *operands, **_: operands[-1])
    mlir.register_lowering(_primitive, lambda _, *operands, **__: operands[-1:])


def _map_borrow(operands: Sequence[Array], axes: Sequence[int | None], *, tangent: bool) -> Any:
    (needed, leaf), axis = operands, axes[1]
    if axes[0] is not None and axis is not None:
        leaf, axis = jnp.moveaxis(leaf, axis, 0), 0
        leaf = select(needed, leaf, jnp.zeros_like(leaf) if tangent else stand_ins(needed, leaf))
    return _borrow_p.bind(needed.any(), leaf, tangent=tangent), axis


def _borrow_tangent(moved: Array, needed: Array, _: Array, **__: Any) -> Array:
    return _borrow_p.bind(needed, moved, tangent=True)


batching.primitive_batchers[_anyone_p] = lambda flags, _: (_anyone_p.bind(flags[0].any()), None)
batching.primitive_batchers[_borrow_p] = _map_borrow
ad.defjvp(_borrow_p, None, _borrow_tangent)
ad.primitive_transposes[_borrow_p] = lambda pulled, *operands, **_: (
    None,
    None if type(pulled) is ad.Zero else _borrow_tangent(pulled, *operands),
)
