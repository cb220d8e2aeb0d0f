"""Array functions used as layers: Keras 3's operations, and Keras 2's `TFOpLambda`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from interop._errors import UnsupportedError
from interop._graph import FUNCTIONS, Dialect, Ref, function_options

_NAMES = {name.replace("_", ""): name for name in FUNCTIONS} | {
    "truediv": "divide",
    "truedivide": "divide",
    "abs": "absolute",
    "pow": "power",
    "concat": "concatenate",
    "eq": "equal",
    "ne": "not_equal",
}
# TensorFlow's symbols that differ from NumPy's functions of the same name.
_SYMBOLS = {
    "compat.v1.where": "where_rows",
    "math.reduce_mean": "typed_mean",
    "compat.v1.reduce_mean": "typed_mean",
}
# Given no axis, Keras 3's take all the axes as one, and TensorFlow's cumsum runs along the batch.
_ALONG_ONE_AXIS = ("cumsum", "softmax", "argsort", "take_along_axis", "concatenate")
_TENSORFLOW_KEYWORDS = {"perm": "axes", "slice_spec": "key"}
_LATER_OPERANDS = ("x1", "x", "x2", "y", "b", "other", "indices")


def is_function(class_name: str) -> bool:
    return class_name.lower() in _NAMES


def function_name(written: str) -> str:
    """From a Keras 3 class such as "NotEqual", or a TensorFlow symbol such as "math.reduce_sum"."""
    scope, _, name = written.rpartition(".")
    name = name.removeprefix("reduce_").replace("_", "").lower()
    scopes = ("", "math", "nn", "linalg", "__operators__", "compat.v1")
    if name not in _NAMES or scope not in scopes:
        raise UnsupportedError(f"the function {written} is not implemented")
    return _SYMBOLS.get(written, _NAMES[name])


def function_call(
    function: str, arguments: list[Any], keywords: Mapping[str, Any], dialect: Dialect
) -> tuple[dict[str, Any], tuple[Ref, ...]]:
    """The options and the inputs of one call, in whose arguments the tensors are `Ref`s."""
    named = {_TENSORFLOW_KEYWORDS.get(key, key): value for key, value in keywords.items()}
    if function == "reshape" and "shape" in named:
        named["newshape"] = named.pop("shape")
    count, allowed = FUNCTIONS[function]
    operands = arguments[:count] + [named.pop(key) for key in _LATER_OPERANDS if key in named]
    if len(operands) != count:
        raise UnsupportedError(f"it passes {len(operands)} operands to {function}")
    if function in ("concatenate", "stack"):
        if not isinstance(operands[0], list):
            raise UnsupportedError(f"it passes {function} one tensor in place of a list")
        operands = operands[0]
    named |= dict(zip(allowed, arguments[count:], strict=False))
    needs_axis = function in _ALONG_ONE_AXIS if dialect == "keras3" else function == "cumsum"
    if needs_axis and named.get("axis") is None:
        raise UnsupportedError(f"it gives {function} no axis")
    named = {key: value for key, value in named.items() if key not in ("name", "stable")}
    for key, value in named.items():
        # Zero leaves any option off but a reduction's `initial`.
        is_off = value is None or (value in (False, "ASCENDING") and key != "initial")
        if key not in allowed and not is_off:
            raise UnsupportedError(f"the option {key}={value!r} of {function} is not implemented")
    kept = {key: named[key] for key in allowed if named.get(key) is not None}
    if "key" in kept:
        index = kept["key"] if isinstance(kept["key"], list) else [kept["key"]]
        kept["key"] = [_index(item) for item in index]
    constants = [operand for operand in operands if not isinstance(operand, Ref)]
    if not _is_constant([*kept.values(), *constants]) or None in constants:
        raise UnsupportedError(f"it passes {function} an argument that is computed")
    return function_options(function, operands, kept)


def _index(item: Any) -> Any:
    """An index as JSON: a number, None, "..." or [start, stop, step]."""
    if isinstance(item, list):
        raise UnsupportedError("it indexes with a list")
    if not isinstance(item, Mapping):
        return item
    if item.get("class_name") == "__ellipsis__":
        return "..."
    bounds = item.get("config", item)
    return [bounds["start"], bounds["stop"], bounds["step"]]


def _is_constant(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str)
