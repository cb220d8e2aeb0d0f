"""The `jaxrnn` command. It imports JAX and TensorFlow only for the work that needs them."""

from interop.cli._commands import main

__all__ = ["main"]
