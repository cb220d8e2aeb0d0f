"""One safetensors file that holds a module's config and weights."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxrnn._placement import as_sharding, replicated
from jaxrnn.persistence._atomic import atomic_path
from jaxrnn.persistence._changes import restore_key_orders
from jaxrnn.persistence._config import Config, build_weightless, checked_config
from jaxrnn.persistence._encode import FileEncoder
from jaxrnn.persistence._tensors import TensorReader, named_arrays, to_stored
from jaxrnn.wrappers._device import DeviceWrapper

FORMAT_VERSION = 1
VERSION_KEY = "jaxrnn_format_version"
CONFIG_KEY = "jaxrnn_config"
KINDS_KEY = "jaxrnn_tensor_kinds"

_CHANGED = "The file has been altered, or a class has changed since it was saved."


def save(module: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Writes a module's config and weights to one safetensors file, atomically.

    The module is first rebuilt from its config, without weights, so that what could not be
    loaded again is an error now.

    Args:
        module: One of jaxrnn's modules, or one of a registered class.
        path: The file to write. An existing one is replaced.

    Raises:
        ValueError: If the module uses a function or a class that is not registered, or has
            variables that its constructor does not make.

    Example:
        >>> import tempfile
        >>> layer = jaxrnn.RNN(jaxrnn.LSTMCell(3, 5, rngs=nnx.Rngs(0)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxrnn.save(layer, f"{folder}/layer.safetensors")
        ...     loaded = jaxrnn.load(f"{folder}/layer.safetensors")
        >>> bool((loaded.cell.kernel[...] == layer.cell.kernel[...]).all())
        True
    """
    state = named_arrays(module) if isinstance(module, nnx.Module) else {}
    arrays = dict(state)

    def rebuild(config: Config) -> nnx.Module:
        return build_weightless(json.loads(json.dumps(config)), arrays.__getitem__)

    checked = checked_config(module, FileEncoder(arrays), rebuild)
    needed = named_arrays(checked.rebuilt)
    if obstacle := checked.obstacle or _first_difference(state, needed):
        raise ValueError(
            f"{type(module).__name__} cannot be saved: {obstacle}. Build it so that its options "
            "describe it, or checkpoint nnx.state(module) with Orbax."
        )
    stored = {name: to_stored(name, array) for name, array in arrays.items()}
    metadata = {
        VERSION_KEY: str(FORMAT_VERSION),
        CONFIG_KEY: json.dumps(checked.config, allow_nan=False),
        KINDS_KEY: json.dumps({name: kind for name, (_, kind) in stored.items() if kind}),
    }
    with atomic_path(path) as staged:
        try:
            save_file({name: tensor for name, (tensor, _) in stored.items()}, staged, metadata)
        except SafetensorError as error:
            raise ValueError(f"Cannot write {path}: {error}") from error


def load(path: str | os.PathLike[str], *, placement: Any = None) -> Any:
    """Reads the module that `save` wrote.

    A file holds names, never code: only registered classes are built, and no weights are drawn.

    Args:
        path: The file to read.
        placement: If given, replaces the placement of every `DeviceWrapper`; for example
            "cpu:0" on a machine that lacks the saved devices.

    Raises:
        ValueError: If the file is damaged, foreign or from a newer jaxrnn, or needs a name that
            is not registered.
    """
    if placement is not None:
        as_sharding(placement)
    with _open(Path(path).expanduser()) as file:
        metadata = file.metadata() or {}
        _check_version(path, metadata)
        try:
            tensors = TensorReader(file, json.loads(metadata[KINDS_KEY]))
            return _read(json.loads(metadata[CONFIG_KEY]), tensors, placement)
        except MemoryError:
            raise
        except Exception as error:  # A config can make a constructor fail in any way.
            is_explained = type(error) is ValueError
            cause = str(error) if is_explained else f"{error!r}. {_CHANGED}"
            raise ValueError(f"Cannot load {path}: {_printable(cause)}") from error


def _open(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise ValueError(
            f"{path} is not a file that jaxrnn.save wrote. For a TensorFlow or Keras folder use "
            "interop.load, and for an Orbax checkpoint use Orbax."
        )
    path.open("rb").close()  # safetensors reports every failure to open as a missing file.
    try:
        # A mapping would keep the file's pages in memory beside the arrays made from them.
        return safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({_printable(str(error))}). "
            "Copy it again; for a Keras, TensorFlow, PyTorch or ONNX file use interop.load."
        ) from error


def _check_version(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if VERSION_KEY not in metadata:
        raise ValueError(
            f"{path} is a safetensors file that jaxrnn.save did not write: it has no config. "
            "For PyTorch weights use interop.load."
        )
    if metadata[VERSION_KEY] != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {metadata[VERSION_KEY]!r}, and this jaxrnn reads version "
            f"{FORMAT_VERSION}. Upgrade jaxrnn to read files from newer releases."
        )


def _read(config: Config, tensors: TensorReader, placement: Any) -> nnx.Module:
    weightless = build_weightless(config, tensors.read, placement)
    needed = named_arrays(weightless)
    option_names = tensors.read_so_far.keys() - needed.keys()
    present = {name: tensors.struct(name) for name in tensors.names - option_names}
    if difference := _first_difference(present, needed):
        raise ValueError(f"Its config and its tensors disagree: {difference}. {_CHANGED}")

    # Straight to their devices: a model that is split among several may not fit on one.
    places = {}
    for wrapper in _device_wrappers(weightless):
        if placement is not None:
            wrapper.placement = placement
        place = replicated(as_sharding(wrapper.placement))
        places.update({id(leaf): place for leaf in named_arrays(wrapper).values()})
    arrays = {id(leaf): tensors.read(name, places.get(id(leaf))) for name, leaf in needed.items()}
    graph, state = nnx.split(weightless)
    module = nnx.merge(graph, jax.tree.map(lambda leaf: arrays[id(leaf)], state))
    restore_key_orders(module, config)
    for wrapper in _device_wrappers(module):
        wrapper.place_parameters()
    return module


def _device_wrappers(module: nnx.Module) -> list[DeviceWrapper]:
    """Outer wrappers first, because the innermost placement wins."""
    by_depth = sorted(nnx.iter_modules(module), key=lambda found: len(found[0]))
    return [inner for _, inner in by_depth if isinstance(inner, DeviceWrapper)]


def _first_difference(present: dict[str, Any], needed: dict[str, Any]) -> str | None:
    for name in sorted(present.keys() | needed.keys()):
        ours, theirs = (_summary(arrays.get(name)) for arrays in (present, needed))
        if ours != theirs:
            return f"{name!r} is {ours}, but by the config it is {theirs}"
    return None


def _summary(array: Any) -> str:
    if array is None:
        return "absent"
    is_float = jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.floating)
    return (
        f"{'a float' if is_float else 'a non-float'} array of shape {getattr(array, 'shape', ())}"
    )


def _printable(text: str) -> str:
    """Text that may quote a file, without control characters."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
