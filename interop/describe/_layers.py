"""Describes jaxrnn's and Flax's cells and layers as they run in inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxrnn
from interop._description import Layer
from interop._errors import InteropError
from interop._in_memory import from_flax
from interop.model import _describe

FLAX_LAYERS = (nnx.RNN, nnx.Bidirectional)
LAYERS = (jaxrnn.RNN, jaxrnn.Bidirectional, jaxrnn.StackedRNN, *FLAX_LAYERS)
_FLAX_CELLS = (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell)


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


def as_layer(module: Any) -> Any:
    """A layer as it is, a cell inside an `RNN`, and None for any other module."""
    if type(module) in LAYERS:
        return module
    return jaxrnn.RNN(module) if hasattr(module, "num_feature_axes") else None


def describe_layer(layer: Any) -> Layer:
    """Raises `UnsupportedError` for a part that is arbitrary code."""
    return _describe.describe_layer(nnx.recursive_map(_in_own_terms, layer))


def _is_narrow(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise InteropError("The module's weights have no values. Export it outside of jit.")
    if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    leaf = jnp.asarray(np.asarray(leaf)) if leaf.committed else leaf
    return leaf.astype(jnp.float32) if _is_narrow(leaf.dtype) else leaf


def _in_own_terms(_: Any, node: Any) -> Any:
    if type(node) is nnx.RNN:
        options = ("time_major", "reverse", "keep_order")
        return jaxrnn.RNN(node.cell, **{option: getattr(node, option) for option in options})
    if type(node) is nnx.Bidirectional:
        merge: Any = "concat" if node.merge_fn is nnx.Bidirectional.merge_fn else node.merge_fn
        directions: Any = node.forward_rnn, node.backward_rnn
        return jaxrnn.Bidirectional(*directions, merge_fn=merge, time_major=node.time_major)
    if type(node) in _FLAX_CELLS:
        node = from_flax(node)
    for option in ("activation_fn", "gate_fn"):
        if callable(function := getattr(node, option, None)):
            setattr(node, option, _name_if_known(function))
    return node


def _name_if_known(function: Callable[[Any], Any]) -> Any:
    """A function counts as a named one if it traces to the same program."""
    program = _program(function)
    names = jaxrnn.activations.NAMES
    return next((n for n in names if _program(jaxrnn.activations.get(n)) == program), function)


def _program(function: Callable[[Any], Any]) -> str | None:
    try:
        return str(jax.make_jaxpr(function)(jnp.zeros((2, 3))))
    except (TypeError, ValueError):  # It needs a certain width, which no named function does.
        return None
