"""Repeats on a new module the changes that a config records after the constructor's options."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxrnn.persistence._paths import describe, follow, is_internal


def assign(root: nnx.Module, change: dict[str, Any], decode: Callable[..., Any]) -> None:
    """Carries out one entry of a config's "assignments"."""
    *route, key = change["path"]
    parent = follow(root, route)
    if not isinstance(parent, nnx.Module) or is_internal(parent, str(key)):
        raise ValueError(f"{describe(change['path'])} is not an attribute that can be assigned.")
    if "same_as" in change:
        value = follow(root, change["same_as"])
    else:
        value = decode(type(parent), key, change["value"])
    holds_state = not isinstance(value, jax.Array) and jax.tree.leaves(nnx.state([value]))
    value = nnx.data(value) if holds_state or isinstance(value, nnx.Module) else value
    if isinstance(parent, nnx.List):
        parent[key] = value
    else:
        setattr(parent, key, value)


def restore_key_orders(root: nnx.Module, config: dict[str, Any]) -> None:
    """Flax sorts keys whenever it splits a module, but a model may loop over a dict of layers."""
    for order in config.get("key_orders", ()):
        container = follow(root, order["path"])
        entries = vars(container) if isinstance(container, nnx.Dict) else container
        for key in order["keys"]:
            entries[key] = entries.pop(key)
