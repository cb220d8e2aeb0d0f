"""Matches the arguments of a call to a model's inputs, and nests its outputs, as Keras does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from interop._graph import Graph, Input
from interop.model._call import Value, floats
from interop.model._run import with_rank


def input_values(graph: Graph, arguments: Sequence[Any], mask: Any) -> list[Value]:
    arrays = _in_order(graph, arguments, "inputs")
    masks = [None] * len(arrays) if mask is None else _in_order(graph, [mask], "masks")
    return [
        Value(_conformed(array, declared), None if own is None else jnp.asarray(own, bool))
        for array, own, declared in zip(arrays, masks, graph.inputs, strict=True)
    ]


def nested(structure: Any, arrays: Sequence[Any]) -> Any:
    """`structure` is a graph's `input_structure` or `output_structure`."""
    return jax.tree.map(arrays.__getitem__, structure)


def _in_order(graph: Graph, arguments: Sequence[Any], what: str) -> list[Any]:
    names = [declared.name for declared in graph.inputs]
    given: Any = arguments[0] if len(arguments) == 1 else list(arguments)
    if isinstance(given, Mapping):
        structure = graph.input_structure
        keys = sorted(structure) if isinstance(structure, Mapping) else names
        keys = keys if set(keys) == set(given) else names
        if set(keys) != set(given):
            raise ValueError(f"The model's {what} are named {keys}, and it got {list(given)}.")
        given = [given[key] for key in keys]
    elif len(names) == 1 and len(arguments) == 1 and not _is_list_of_one(given, graph.inputs[0]):
        return [given]
    found = given if isinstance(given, list | tuple) else [given]
    if len(found) != len(names):
        found = jax.tree.leaves(found)
    if len(found) != len(names):
        raise ValueError(
            f"The model takes {len(names)} {what}, {names}, and got {len(found)}. "
            "Pass them in that order, or as a dict by name."
        )
    return list(found)


def _is_list_of_one(given: Any, declared: Input) -> bool:
    """Whether `given` is `[array]`, rather than a batch of one row that is written as a list."""
    if not isinstance(given, list | tuple) or len(given) != 1 or not hasattr(given[0], "ndim"):
        return False
    return declared.shape is None or given[0].ndim == len(declared.shape)


def _conformed(given: Any, declared: Input) -> jax.Array:
    array = with_rank(jnp.asarray(given), declared.shape)
    shape = declared.shape
    # Batch and time are left free, since no weight depends on them unless a later layer says so.
    if shape is not None and (
        array.ndim != len(shape)
        or any(
            size not in (None, own) for size, own in zip(shape[2:], array.shape[2:], strict=True)
        )
    ):
        raise ValueError(
            f"The input {declared.name!r} takes shape {shape} and got {array.shape}. "
            "The first axis is the batch; None stands for any size."
        )
    if declared.dtype.startswith(("int", "uint", "bool")):
        return array.astype(jax.dtypes.canonicalize_dtype(np.dtype(declared.dtype)))
    return floats(array)
