"""Turns descriptions into modules, and back."""

from interop.model._model import Model

__all__ = ["Model"]
