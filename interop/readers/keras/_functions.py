"""Array functions used as layers: Keras 3's operations, and Keras 2's `TFOpLambda`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from interop._errors import UnsupportedError
from interop._graph import FUNCTIONS, Ref

_NAMES = {name.replace("_", ""): name for name in FUNCTIONS} | {
    "truediv": "divide",
    "truedivide": "divide",
    "abs": "absolute",
    "pow": "power",
    "concat": "concatenate",
    "eq": "equal",
    "ne": "not_equal",
}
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
    return _NAMES[name]


def function_call(
    function: str, arguments: list[Any], keywords: Mapping[str, Any]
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
    if function == "cumsum" and named.get("axis") is None:  # The frameworks' defaults differ.
        raise UnsupportedError("it gives cumsum no axis")
    named = {key: value for key, value in named.items() if key not in ("name", "stable")}
    for key, value in named.items():
        if key not in allowed and value not in (None, False, "ASCENDING"):
            raise UnsupportedError(f"the option {key}={value!r} of {function} is not implemented")
    kept = {key: named[key] for key in allowed if named.get(key) is not None}
    if "key" in kept:
        index = kept["key"] if isinstance(kept["key"], list) else [kept["key"]]
        kept["key"] = [_index(item) for item in index]
    constants = [operand for operand in operands if not isinstance(operand, Ref)]
    if not _is_constant([*kept.values(), *constants]) or None in constants:
        raise UnsupportedError(f"it passes {function} an argument that is computed")
    options = {
        "function": function,
        "operands": [None if isinstance(operand, Ref) else operand for operand in operands],
        "keywords": kept,
    }
    return options, tuple(operand for operand in operands if isinstance(operand, Ref))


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
