"""Describes jaxrnn's and Flax's cells and layers as they run in inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxrnn
from interop._description import Layer
from interop._in_memory import from_flax
from interop.model import _describe
from interop.readers.flax import CELL_KINDS

FLAX_LAYERS = (nnx.RNN, nnx.Bidirectional)
LAYERS = (*_describe.OWN_LAYERS, *FLAX_LAYERS)


def as_layer(module: Any) -> Any:
    """A layer as it is, a cell inside an `RNN`, and None for any other module."""
    if type(module) in LAYERS:
        return module
    return jaxrnn.RNN(module) if hasattr(module, "num_feature_axes") else None


def describe_layer(layer: Any) -> Layer:
    """Raises `UnsupportedError` for a part that is arbitrary code."""
    return _describe.describe_layer(nnx.recursive_map(_in_own_terms, layer))


def _in_own_terms(_: Any, node: Any) -> Any:
    if type(node) is nnx.RNN:
        options = ("time_major", "reverse", "keep_order")
        return jaxrnn.RNN(node.cell, **{option: getattr(node, option) for option in options})
    if type(node) is nnx.Bidirectional:
        merge: Any = "concat" if node.merge_fn is nnx.Bidirectional.merge_fn else node.merge_fn
        directions: Any = node.forward_rnn, node.backward_rnn
        return jaxrnn.Bidirectional(*directions, merge_fn=merge, time_major=node.time_major)
    if type(node) in CELL_KINDS:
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
