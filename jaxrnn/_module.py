"""The base of every jaxrnn module."""

from typing import Any

from flax import nnx


class Module(nnx.Module):
    """Keeps each constructor option, except `rngs`, as an attribute of the same name."""

    def get_config(self) -> dict[str, Any]:
        """Describes this module, without its weights, for `jaxrnn.from_config`."""
        from jaxrnn.persistence import get_config  # That package builds modules, so it comes later.

        return get_config(self)
