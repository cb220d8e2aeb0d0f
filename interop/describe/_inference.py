"""Copies a module as it runs in inference."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxrnn
from interop._errors import InteropError


def check_module(module: Any) -> None:
    if not isinstance(module, nnx.Module):
        raise InteropError(
            f"Expected a cell, a layer or a model that is an nnx.Module, and got a "
            f"{type(module).__name__}. Open a file with interop.load first, and bring a Linen, "
            "Keras or PyTorch module over with from_flax, from_keras or from_torch."
        )


def inference_copy(module: Any) -> Any:
    """`module` in eval mode, on one device, and in float32 wherever it uses 16 bits."""
    check_module(module)

    def simplify(_: Any, node: Any) -> Any:
        if type(node) is jaxrnn.DeviceWrapper:
            return node.cell
        if isinstance(node, nnx.Module) and _is_narrow(getattr(node, "dtype", None)):
            node.dtype = jnp.dtype(jnp.float32)  # type: ignore[attr-defined]
        return node

    structure, state = nnx.split(module)
    copy = nnx.recursive_map(simplify, nnx.merge(structure, jax.tree.map(_plain, state), copy=True))
    copy.eval()
    return copy


def uses_16_bits(module: nnx.Module) -> bool:
    dtypes = [getattr(part, "dtype", None) for _, part in nnx.iter_modules(module)]
    dtypes += [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(nnx.state(module))]
    return any(map(_is_narrow, dtypes))


def _is_narrow(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise InteropError("The module's weights have no values. Export it outside of jit.")
    if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    leaf = jnp.asarray(np.asarray(leaf)) if leaf.committed else leaf
    return leaf.astype(jnp.float32) if _is_narrow(leaf.dtype) else leaf
