from typing import Any

import pytest


@pytest.fixture(autouse=True)
def _docstring_names(request: pytest.FixtureRequest, doctest_namespace: dict[str, Any]) -> None:
    """Gives docstring examples the usual imports."""
    if isinstance(request.node, pytest.DoctestItem):
        import jax
        import numpy as np
        from flax import nnx

        import interop
        import jaxrnn

        doctest_namespace.update(
            jax=jax, jnp=jax.numpy, np=np, nnx=nnx, jaxrnn=jaxrnn, interop=interop
        )
