"""A module's arrays as the tensors of a safetensors file, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from jaxrnn.persistence._paths import name_at

_KEY = "key:"


def named_arrays(module: Any) -> dict[str, Any]:
    """Every array in a module's state. A shared variable appears once, under its first path."""
    arrays = {}
    for path, holder in nnx.to_flat_state(nnx.state(module)):
        value = holder.get_raw_value() if isinstance(holder, nnx.Variable) else holder
        for keys, leaf in jax.tree.leaves_with_path(value):
            inner = (jax.tree_util.keystr((key,), simple=True) for key in keys)
            arrays[name_at((*path, *inner))] = leaf
    return arrays


def to_stored(name: str, value: Any) -> tuple[np.ndarray, str | None]:
    """An array's elements, and its kind unless it is an ordinary JAX array."""
    kind = None
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise ValueError(f"{name!r} has no values yet. Save a real module, outside of jax.jit.")
    if not isinstance(value, jax.Array):
        kind = "numpy" if isinstance(value, np.ndarray | np.generic) else "python"
    elif jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        kind, value = f"{_KEY}{jax.random.key_impl(value)}", jax.random.key_data(value)
    elif value.weak_type and not value.shape:
        kind = "weak"
    # A view, not a copy, of an array in host memory. safetensors ignores strides.
    return np.asarray(value, order="C"), kind


class TensorReader:
    """Reads each tensor of an open file once."""

    def __init__(self, file: Any, kinds: dict[str, str]) -> None:
        self._file = file
        self._kinds = kinds
        self.names = set(file.keys())
        self.read_so_far: dict[str, Any] = {}
        for name in self.names:
            _check_width(name, file.get_slice(name).get_dtype(), kinds.get(name))

    def read(self, name: str, place: Sharding | None = None) -> Any:
        if name not in self.read_so_far:
            stored = self._file.get_tensor(name)
            self.read_so_far[name] = _from_stored(stored, self._kinds.get(name), place)
        return self.read_so_far[name]

    def struct(self, name: str) -> jax.ShapeDtypeStruct:
        """The shape from the file's header, with a dtype that only tells floats from the rest."""
        header = self._file.get_slice(name)
        dtype = jnp.float32 if header.get_dtype().startswith(("F", "BF")) else jnp.int32
        shape, is_key = header.get_shape(), self._kinds.get(name, "").startswith(_KEY)
        return jax.ShapeDtypeStruct(shape[:-1] if is_key else shape, dtype)


def _from_stored(stored: np.ndarray, kind: str | None, place: Sharding | None) -> Any:
    if kind == "numpy":
        return stored
    if kind == "python":
        return stored.item()
    if kind == "weak":
        return jax.device_put(stored.item(), place)
    # Waiting lets go of this tensor's bytes before the next one is read.
    array = jax.device_put(stored, place).block_until_ready()
    return array if kind is None else jax.random.wrap_key_data(array, impl=kind.removeprefix(_KEY))


def _check_width(name: str, stored_dtype: str, kind: str | None) -> None:
    """Refuses a JAX array of a safetensors dtype such as "F64" where JAX has 32 bits."""
    is_cut = jax.dtypes.canonicalize_dtype(np.float64) != np.float64
    if is_cut and kind is None and stored_dtype in ("F64", "I64", "U64"):
        raise ValueError(
            f"{name!r} has 64 bits, which JAX would cut to 32. Set JAX_ENABLE_X64=1, or load "
            "inside `with jax.enable_x64():`."
        )
