"""Finds what a user's module is to be called with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from interop._errors import InteropError, in_brief
from interop._ports import BATCH, LENGTHS, STEPS, Port, structs

_MASK = Port("mask", (None, None), "bool", role="mask")


def find_inputs(module: Any, example: Any, lengths: bool) -> tuple[list[Port], Callable[..., Any]]:
    """The inputs, and a function of a module and those inputs that calls it.

    Args:
        example: Arrays for the leading parameters, or None.
        lengths: Whether to feed a parameter for lengths that has a default.
    """
    if not callable(module):
        raise InteropError(f"{type(module).__name__} has no __call__. Export one of its layers.")
    examples = [] if example is None else list(example) if type(example) is tuple else [example]
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(module.__call__).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL and not parameters:  # As in nnx.Sequential.
            names = ["inputs", *(f"inputs_{position}" for position in range(1, len(examples)))]
            parameters += [inspect.Parameter(name, parameter.POSITIONAL_ONLY) for name in names]
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters.append(parameter)
    fed = [
        parameter
        for position, parameter in enumerate(parameters)
        if position < max(1, len(examples))
        or parameter.default is parameter.empty
        or (lengths and _is_lengths(parameter.name))
    ]
    if len(fed) < max(1, len(examples)):
        raise InteropError(
            f"{type(module).__name__} takes {len(fed)} named inputs and has "
            f"{max(1, len(examples))} to be given. Pass a tuple with one array for each."
        )
    by_position = sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in fed)

    def call(module: Any, *inputs: Any) -> Any:
        named = list(zip((parameter.name for parameter in fed), inputs, strict=True))
        return module(*inputs[:by_position], **dict(named[by_position:]))

    rest = [
        _port(module, parameter.name, examples[position] if position < len(examples) else None)
        for position, parameter in enumerate(fed)
        if position
    ]
    first = first_port(module, fed[0].name, next(iter(examples), None), call, rest)
    return [first, *rest], call


def first_port(
    module: Any, name: str, example: Any, call: Callable[..., Any], rest: Sequence[Port]
) -> Port:
    """From `example`, or else the first input that the module's parts suggest and that it takes."""
    time_major = getattr(module, "time_major", False) is True
    candidates = _suggested(module, name) if example is None else [_port(module, name, example)]
    cause = "it has no embedding and no layer with in_features"
    for port in (replace(candidate, time_major=time_major) for candidate in candidates):
        try:
            arrays = structs([port, *rest], BATCH, STEPS)
            jax.eval_shape(lambda *inputs: call(nnx.clone(module), *inputs), *arrays)
            return port
        except Exception as error:  # The user's code may raise anything.
            cause = in_brief(error)
    if example is not None and np.ndim(example) > 1:  # It may take one length alone.
        return replace(port, shape=(None, *np.shape(example)[1:]))
    raise InteropError(
        f"The inputs of {type(module).__name__} cannot be told from its layers ({cause}). "
        "Pass example= with an array for each input."
    )


def _is_lengths(name: str) -> bool:
    return name.lower().rpartition("_")[2] in ("len", "lens", "length", "lengths", "seqlen")


def _port(module: Any, name: str, example: Any) -> Port:
    if _is_lengths(name) and (example is None or np.ndim(example) == 1):
        return LENGTHS
    if name == "mask" and (example is None or np.ndim(example) == 2):
        return _MASK
    if example is None:
        raise InteropError(
            f"{type(module).__name__} needs the argument {name!r}. If it is an array, pass "
            "example= with one array for each input; otherwise give it a default."
        )
    array = np.asarray(example)
    if array.dtype.kind not in "biufV" or not array.ndim:
        raise InteropError(f"The example for {name!r} must be an array with the batch first.")
    if array.dtype.kind in "fV":
        free = 2 if array.ndim > 2 else 1
        return Port(name, (None,) * free + array.shape[free:])
    shape = (None,) * min(2, array.ndim) + array.shape[2:]
    if array.dtype.kind == "b":
        return Port(name, shape, "bool")
    bound = min([*_vocabularies(module)] or [int(array.max(initial=0)) + 1])
    return Port(name, shape, "int32", bound=bound, padding=0)


def _vocabularies(module: Any) -> Iterator[int]:
    return (m.num_embeddings for _, m in nnx.iter_modules(module) if isinstance(m, nnx.Embed))


def _suggested(module: Any, name: str) -> list[Port]:
    ports = []
    if sizes := list(_vocabularies(module)):
        ports.append(Port(name, (None, None), "int32", bound=min(sizes), padding=0))
    widths = (getattr(part, "in_features", None) for _, part in nnx.iter_modules(module))
    known = dict.fromkeys(width for width in widths if isinstance(width, int))
    return ports + [Port(name, (None, None, width)) for width in known]
