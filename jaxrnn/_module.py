"""The base of every jaxrnn module."""

from flax import nnx


class Module(nnx.Module):
    """Keeps each constructor option, except `rngs`, as an attribute of the same name."""
