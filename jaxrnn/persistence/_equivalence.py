"""Tells whether two values that a constructor made on different runs behave alike."""

import contextlib
import functools
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx


def equivalent(original: Any, rebuilt: Any, open_pairs: frozenset[Any] = frozenset()) -> bool:
    """Equality that sees through closures, partials and objects without `__eq__`.

    `rebuilt` comes from a module without weights. There a `ShapeDtypeStruct` is an array that
    loading fills in, and a tracer is one that loading cannot reach.
    """
    pair = id(original), id(rebuilt)
    if original is rebuilt or pair in open_pairs:
        return True
    if isinstance(rebuilt, jax.core.Tracer | nnx.Variable):
        return False
    if isinstance(rebuilt, jax.ShapeDtypeStruct):
        return getattr(original, "shape", () if np.isscalar(original) else None) == rebuilt.shape
    if any(isinstance(value, np.ndarray | jax.Array) for value in (original, rebuilt)):
        return type(original) is type(rebuilt) and np.array_equal(original, rebuilt)
    with contextlib.suppress(Exception):  # A user's __eq__ may stumble over arrays.
        if original == rebuilt or (original != original and rebuilt != rebuilt):
            return True
    if type(original) is not type(rebuilt) or isinstance(original, type | types.ModuleType):
        return False
    ours, theirs = _parts(original), _parts(rebuilt)
    if ours is None or theirs is None:
        # An opaque object without equality, such as a lock, is taken on trust.
        return type(original).__eq__ is object.__eq__
    return len(ours) == len(theirs) and all(
        equivalent(a, b, open_pairs | {pair}) for a, b in zip(ours, theirs, strict=True)
    )


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if hasattr(value, "__dict__"):
        return sorted(vars(value).items())
    return None
