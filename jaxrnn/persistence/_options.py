"""Reads from an object the arguments that rebuild it, and calls a constructor with them."""

import inspect
import re
from inspect import Parameter
from typing import Any

from flax import nnx

_INITIALIZER_NAME = re.compile(r"(?!.*(carry|state))(.*_)?init(iali[sz]er)?(_fn)?")


def is_weight_initializer(name: Any, value: Any) -> bool:
    """Whether an option only draws weights. One that starts a carry changes the function."""
    return (
        isinstance(name, str)
        and _INITIALIZER_NAME.fullmatch(name) is not None
        and callable(value)
        and not isinstance(value, nnx.Module)
    )


def options_of(instance: Any) -> dict[str, Any]:
    if hasattr(type(instance), "constructor_options"):
        return dict(instance.constructor_options())
    if type(instance) is nnx.Sequential:
        return {"fns": list(instance.layers)}
    options = {}
    for name, parameter in parameters_of(type(instance)).items():
        # nnx.RNN replaces state_axes=None by an object. Saving notices if that is not the default.
        if name == "rngs" or (name == "state_axes" and isinstance(instance, nnx.RNN)):
            continue
        if hasattr(instance, name):
            value = getattr(instance, name)
            # A default function needs no name, since the constructor supplies it again.
            if not (value is parameter.default and inspect.isroutine(value)):
                options[name] = value
        elif parameter.default is Parameter.empty:
            raise ValueError(
                f"{type(instance).__name__} does not keep its constructor's argument {name!r}, so "
                f"it cannot be rebuilt. Add `self.{name} = {name}` to its __init__, or give it a "
                "method constructor_options() that returns the arguments as a dict."
            )
    return options


def parameters_of(kind: type) -> dict[str, Parameter]:
    """A constructor's parameters, with those that its `*args` and `**kwargs` hand to a base."""
    if issubclass(kind, tuple):
        return dict(inspect.signature(kind).parameters)
    found: dict[str, Parameter] = {}
    takes_positional = True
    for base in kind.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
        kinds = {parameter.kind for parameter in own}
        for parameter in own:
            is_passed_on = parameter.kind is Parameter.VAR_KEYWORD or (
                parameter.kind is Parameter.VAR_POSITIONAL and Parameter.VAR_KEYWORD in kinds
            )
            is_optional = parameter.default is not Parameter.empty
            is_reachable = takes_positional or is_optional or parameter.name == "rngs"
            if is_reachable and not is_passed_on:
                found.setdefault(parameter.name, parameter)
        if Parameter.VAR_KEYWORD not in kinds:
            break
        takes_positional &= Parameter.VAR_POSITIONAL in kinds
    return found


def construct(kind: type, options: dict[str, Any], rngs: nnx.Rngs | None) -> Any:
    parameters = parameters_of(kind)
    keywords = dict(options)
    if "rngs" in parameters:
        if rngs is not None:
            keywords["rngs"] = rngs
        elif parameters["rngs"].default is Parameter.empty:
            raise ValueError(
                f"{kind.__name__} draws new weights. Pass rngs=nnx.Rngs(seed) to from_config, or "
                "use jaxrnn.save and jaxrnn.load to keep the weights."
            )
    positional = []
    if any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters.values()):
        for name, parameter in parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                positional.extend(keywords.pop(name, ()))
                break
            positional.append(keywords.pop(name, parameter.default))
    return kind(*positional, **keywords)
