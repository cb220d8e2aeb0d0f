"""The names under which files refer to classes and functions."""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn import activations, cells, control, decoding, wrappers
from jaxrnn._bucketing import Batch
from jaxrnn._layers import RNN, Bidirectional, StackedRNN
from jaxrnn.engines._choices import EngineChoice

ENTRY_POINT_GROUP = "jaxrnn.modules"

_RESERVED_PREFIXES = ("jaxrnn.", "flax.", "jax.")
_FLAX_CLASSES = (
    *("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell", "RNN", "Bidirectional"),
    *("Linear", "Embed", "Dropout", "LayerNorm", "RMSNorm", "BatchNorm", "PReLU", "Sequential"),
)
_PUBLIC = (
    *(Batch, EngineChoice, RNN, Bidirectional, StackedRNN),
    *(getattr(p, name) for p in (cells, wrappers, control, decoding) for name in p.__all__),
)

# Released names never change.
_TABLE: dict[str, Any] = {
    **{f"jaxrnn.{kind.__name__}": kind for kind in _PUBLIC if isinstance(kind, type)},
    **{f"jaxrnn.activations.{name}": activations.get(name) for name in activations.NAMES},
    **{f"flax.nnx.{name}": getattr(nnx, name) for name in _FLAX_CLASSES},
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in ("celu", "gelu", "leaky_relu")},
    **{f"jax.numpy.{n}": getattr(jnp, n) for n in ("add", "multiply", "maximum", "minimum")},
    "jax.lax.Precision": jax.lax.Precision,
    "jax.lax.DotAlgorithmPreset": jax.lax.DotAlgorithmPreset,
}

Registered = TypeVar("Registered", bound=Callable[..., Any])


@overload
def register(target: Registered, *, name: str | None = None) -> Registered: ...
@overload
def register(*, name: str) -> Callable[[Registered], Registered]: ...
def register(target: Any = None, *, name: str | None = None) -> Any:
    """Lets files refer to a class or a function by name. Works as a decorator too.

    Register it both in the program that saves and in the one that loads: a file holds the name,
    never the code. A class must keep each constructor option, except `rngs`, as an attribute of
    the same name, or have a method `constructor_options()` that returns them as a dict.

    Args:
        target: A module class, a function, an enum, a dataclass or a named tuple.
        name: By default the target's `__name__`. A lambda or a partial needs one.

    Returns:
        The target, unchanged.

    Example:
        >>> @jaxrnn.register
        ... def halved_sum(inputs, outputs):
        ...     return (inputs + outputs) / 2
        >>> cell = jaxrnn.GRUCell(4, 4, rngs=nnx.Rngs(0))
        >>> jaxrnn.ResidualWrapper(cell, residual_fn=halved_sum).get_config()["options"][
        ...     "residual_fn"
        ... ]
        {'function': 'halved_sum'}
    """
    if target is None:
        return functools.partial(register, name=name)
    if not callable(target) or isinstance(target, nnx.Module):
        raise TypeError(
            f"register takes a class or a function, not an instance of {type(target).__name__}. "
            "For a module, register its class; give a name as name=."
        )
    if name is None:
        name = getattr(target, "__name__", "")
        if not name or not name.isidentifier():
            raise ValueError(f"{target!r} has no name of its own. Pass name= to register.")
    if not isinstance(name, str) or not name or name.startswith(_RESERVED_PREFIXES):
        raise ValueError(
            f"name must be a string that does not start with {', '.join(_RESERVED_PREFIXES)} "
            f"but is {name!r}."
        )
    # A definition that is run again, as in a notebook, takes over its own name.
    if _origin(_TABLE.get(name, target)) != _origin(target):
        raise ValueError(
            f"The name {name!r} is taken by {_origin(_TABLE[name])}. Pass another as name=."
        )
    _TABLE[name] = target
    return target


def name_of(target: Any) -> str | None:
    """The first name that `target` was given."""
    return next((name for name, known in _TABLE.items() if known is target), None)


def look_up(name: str) -> Any:
    if name not in _TABLE:
        # Only a package that is installed and offers this very name can be imported here.
        for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
            register(entry_point.load(), name=name)
    if name not in _TABLE:
        remedy = (
            "Upgrade jaxrnn."
            if name.startswith(_RESERVED_PREFIXES)
            else "Import the code that defines it, and pass it to jaxrnn.register, before loading."
        )
        raise ValueError(f"Nothing is registered under the name {name!r}. {remedy}")
    return _TABLE[name]


def _origin(target: Any) -> str:
    defined = target if hasattr(target, "__qualname__") else type(target)
    return f"{defined.__module__}.{defined.__qualname__}"
