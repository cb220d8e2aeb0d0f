"""Loads recurrent networks that other frameworks trained, checks them, and exports them again.

Names are imported on first use, so that reading a file needs neither JAX nor TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from interop._errors import InteropError, MissingExtraError, UnrecordedError, UnsupportedError

if TYPE_CHECKING:
    from interop._export import export, to_cudnn, to_keras, to_torch
    from interop._in_memory import from_cudnn, from_flax, from_keras, from_torch
    from interop._load import load
    from interop.model import Model
    from interop.verification import verify

_HOMES = {
    "Model": "interop.model",
    "export": "interop._export",
    "from_cudnn": "interop._in_memory",
    "from_flax": "interop._in_memory",
    "from_keras": "interop._in_memory",
    "from_torch": "interop._in_memory",
    "load": "interop._load",
    "to_cudnn": "interop._export",
    "to_keras": "interop._export",
    "to_torch": "interop._export",
    "verify": "interop.verification",
}

__all__ = [
    "InteropError",
    "MissingExtraError",
    "Model",
    "UnrecordedError",
    "UnsupportedError",
    "export",
    "from_cudnn",
    "from_flax",
    "from_keras",
    "from_torch",
    "load",
    "to_cudnn",
    "to_keras",
    "to_torch",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'interop' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
