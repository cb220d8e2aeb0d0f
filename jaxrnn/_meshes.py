"""What the types of arrays say about their mesh, and what follows from it."""

import contextlib
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxrnn._placement import is_staging
from jaxrnn._types import Array, PyTree


def varying_axes(leaf: Array) -> tuple[str, ...]:
    """Under `shard_map`, the mesh axes along which the shards of `leaf` differ."""
    kind = jax.typeof(leaf)
    return tuple(a for a in kind.sharding.mesh.axis_names if a in kind.manual_axis_type.varying)


def shards_must_agree(leaf: Array) -> bool:
    """Whether `shard_map` has left the compiler an axis, along which it may add collectives.

    A shard that ran a loop for longer than the others would wait at those for ever.
    """
    mesh = jax.typeof(leaf).sharding.mesh
    return bool(mesh.manual_axes) and any(
        size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes
    )


def on_mesh_of(tree: PyTree) -> contextlib.AbstractContextManager[Any]:
    """While tracing, enters the Explicit mesh of `tree`: outside one, zeros lose their sharding."""
    meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree) if isinstance(a, Array))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is not None and jax.sharding.get_abstract_mesh().empty and is_staging():
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def with_whole_features(leaf: Array) -> Array:
    """Gathers the last axis on an Explicit mesh, where a divided one cannot be cut or joined."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec[-1:]):
        return leaf
    return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec(*sharding.spec[:-1])))
