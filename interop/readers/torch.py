"""PyTorch state dicts, pickled or in safetensors, and PyTorch modules in memory."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from interop._description import Cell, Kind, Layer
from interop._errors import InteropError, UnsupportedError
from interop._extras import require
from interop._files import first_bytes
from interop._limits import MAX_NESTING, check_bytes, check_entries, check_tensors
from interop._source import Description, Hints
from interop.readers._cells import as_weights, check_shapes, kind_with, unused_name
from interop.readers.cudnn import buffer_layout, named_cell, named_stack

_PARAMETER = re.compile(r"(weight_(ih|hh|hr)|bias_(ih|hh))(_l(?P<layer>\d{1,4})(_reverse)?)?")
_FIRST_KERNEL = re.compile(r"(.*\.|)weight_ih(_l0)?", re.DOTALL)
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NUMPY_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def recognises(path: Path) -> bool:
    if not path.is_file():
        return False
    start = first_bytes(path)
    # The pickle is the first entry of the archive, so this holds for a truncated file too.
    zipped = start.startswith(b"PK\x03\x04") and b"/data.pkl" in start
    return zipped or _LEGACY_MAGIC in start[:32] or _is_safetensors(start)


def read(path: Path, hints: Hints) -> Description:
    if hints.architecture is not None:
        raise InteropError(f"{path} is a PyTorch state dict and takes no architecture. Omit it.")
    skipped: list[str] = []
    metadata: dict[str, str] = {}
    if _is_safetensors(first_bytes(path)):
        tensors, metadata = _read_safetensors(path)
    else:
        tensors, skipped = _read_pickle(path)
    description = Description(
        format="PyTorch state dict", layers={}, tensors=tensors, skipped=skipped
    )
    matches = [match for key in tensors if (match := _FIRST_KERNEL.fullmatch(key))]
    modules: dict[str, dict[str, np.ndarray]] = {match[1]: {} for match in matches}
    for key, array in tensors.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[:start] in modules:
                modules[key[:start]][key[start:]] = array
    for prefix, own in modules.items():
        single_cell = "weight_ih_l0" not in own
        name = unused_name(prefix.removesuffix(".") or "rnn", description.layers)
        try:
            kind, arrays = _standard_parameters(name, own, single_cell)
        except InteropError as error:
            description.refused[name] = str(error)
            continue
        activation = "tanh"
        if kind == "simple":
            recorded = metadata.get(f"{prefix}nonlinearity", metadata.get("nonlinearity"))
            activation = recorded or hints.ask(name, "nonlinearity", "tanh")
            if activation not in ("tanh", "relu"):
                raise InteropError(f"{name}.nonlinearity is {activation!r}. Use 'tanh' or 'relu'.")
        description.layers[name] = _layer(arrays, kind, activation=activation)
        for key in own:
            if _PARAMETER.fullmatch(key):
                del tensors[prefix + key]
    return description


def read_module(module: Any) -> Layer | Cell:
    """An `nn.LSTM`, `nn.GRU` or `nn.RNN` as a layer, or one of their cells as a cell."""
    nn = require("torch", "from_torch").nn
    classes = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
    name = type(module).__name__
    base = next((cls for cls in classes if isinstance(module, cls)), None)
    if base is None:
        parts = module.named_modules() if isinstance(module, nn.Module) else ()
        inner = [key for key, part in parts if isinstance(part, classes)]
        remedy = f"Pass one of its submodules {inner}." if inner else "Files open with load()."
        raise UnsupportedError(
            f"from_torch takes nn.LSTM, nn.GRU, nn.RNN or one of their cells, not {name}. {remedy}"
        )
    if type(module).forward is not base.forward:
        raise UnsupportedError(
            f"{name} overrides forward(), so it may compute anything. If it computes what "
            f"nn.{base.__name__} does, load its state dict into one and pass that."
        )
    single_cell = isinstance(module, nn.RNNCellBase)
    if single_cell:
        keys = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
    else:
        layout = buffer_layout("lstm", 1, 1, module.num_layers, module.bidirectional, 1)
        keys = [key for key, _ in layout]
    # Attributes, unlike the state dict, give pruned and normalised weights as they are applied.
    found = {key: getattr(module, key, None) for key in keys}
    own = {key: _to_numpy(value).copy() for key, value in found.items() if value is not None}
    kind, arrays = _standard_parameters(name, own, single_cell)
    activation = getattr(module, "nonlinearity", "tanh")
    if single_cell:
        return named_cell(arrays, "_l0", kind, activation)
    time_major = not module.batch_first
    return _layer(
        arrays, kind, activation=activation, dropout=module.dropout, time_major=time_major
    )


def _layer(arrays: Mapping[str, np.ndarray], kind: Kind, **options: Any) -> Layer:
    stack = named_stack(arrays, kind, *_depth_and_directions(arrays), **options)
    return stack if len(stack.layers) > 1 else stack.layers[0]


def _depth_and_directions(arrays: Mapping[str, np.ndarray]) -> tuple[int, bool]:
    numbers = [int(match["layer"] or 0) for key in arrays if (match := _PARAMETER.fullmatch(key))]
    return max(numbers) + 1, any(key.endswith("_reverse") for key in arrays)


def _standard_parameters(
    name: str, own: Mapping[str, np.ndarray], single_cell: bool
) -> tuple[Kind, dict[str, np.ndarray]]:
    """The kind of a module and its checked weights; a single cell's are named as a first layer."""
    foreign = [key for key in own if not _PARAMETER.fullmatch(key)]
    # Cells written by hand often borrow the standard names; a subclass may only add a head.
    if foreign := [key for key in foreign if single_cell or key.startswith(("weight_", "bias_"))]:
        raise UnsupportedError(
            f"It has tensors {foreign[:6]} that PyTorch's own recurrent modules lack, so it may "
            "compute another function. If it does not, pass the module to from_torch."
        )
    suffix = "_l0" if single_cell else ""
    arrays = {key + suffix: as_weights(key, own[key]) for key in own if _PARAMETER.fullmatch(key)}
    kernel, recurrent = arrays["weight_ih_l0"], arrays.get("weight_hh_l0")
    projection = arrays.get("weight_hr_l0")
    widest = recurrent if projection is None else projection
    kind = None
    if widest is not None and kernel.ndim == widest.ndim == 2 and widest.size:
        kind = kind_with(len(kernel) / widest.shape[1])
    if kind is None or widest is None or (projection is not None and kind != "lstm"):
        shapes = {key: array.shape for key, array in list(own.items())[:6]}
        raise UnsupportedError(f"Its weights {shapes} are not those of an LSTM, a GRU or an RNN.")
    layout = buffer_layout(
        kind,
        kernel.shape[1],
        widest.shape[1],
        *_depth_and_directions(arrays),
        projection_features=None if projection is None else len(projection),
    )
    has_bias = any(key.startswith("bias") for key in arrays)
    needed = {key: shape for key, shape in layout if has_bias or key.startswith("weight")}
    check_shapes(name, arrays, needed)
    if extra := sorted(set(arrays) - set(needed)):
        raise UnsupportedError(f"Its tensors {extra} do not fit its other weights.")
    return kind, arrays


def _is_safetensors(start: bytes) -> bool:
    """The length of the header in eight bytes, which is far below 2**32, and then JSON."""
    return start[4:9] == b"\0\0\0\0{"


def _read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16.
    import safetensors

    check_bytes(path, path.stat().st_size)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            check_entries(path, len(keys := file.keys()))
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise InteropError(
            f"{path} is not a complete safetensors file ({error}). Download or save it again."
        ) from error


def _read_pickle(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """The tensors by dotted name, and the names of those that belong to optimisers."""
    torch = require("torch", "Reading a PyTorch state dict")
    content = _unpickle(torch, path)
    kept, skipped = {}, []
    for count, (name, value, in_optimiser) in enumerate(_leaves(path, content, (), False), 1):
        check_entries(path, count)
        if not isinstance(value, torch.Tensor):
            continue
        if in_optimiser:
            skipped.append(name)
        elif name in kept:
            raise InteropError(f"{path} has two tensors named {name!r}. Save one state dict alone.")
        else:
            kept[name] = value
    check_tensors(path, [(tensor.shape, tensor.element_size()) for tensor in kept.values()])
    return {name: _to_numpy(tensor) for name, tensor in kept.items()}, skipped


def _unpickle(torch: Any, path: Path) -> Any:
    try:
        if first_bytes(path, 2) == b"PK":
            with zipfile.ZipFile(path) as archive:
                entries = archive.infolist()
            if any(entry.filename.endswith("/constants.pkl") for entry in entries):
                raise UnsupportedError(
                    f"{path} is a TorchScript program, and programs are never loaded. If you "
                    "trust it, save torch.jit.load(path).state_dict() and load that."
                )
            check_bytes(path, sum(entry.file_size for entry in entries))
        else:
            check_bytes(path, path.stat().st_size)
        # Given an open file, torch does not choose a format from the extension.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except InteropError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise UnsupportedError(
                f"{path} holds a pickled {needed[1]}, and loading that would run code. If you "
                "trust the file, open it in PyTorch and save model.state_dict() alone."
            ) from error
        raise InteropError(
            f"{path} is a truncated or damaged PyTorch file ({type(error).__name__}). "
            "Download or save it again."
        ) from error


def _leaves(
    path: Path, value: Any, keys: tuple[Any, ...], in_optimiser: bool
) -> Iterator[tuple[str, Any, bool]]:
    """Everything in nested containers, the containers too, so that the caller can count them."""
    if len(keys) > MAX_NESTING:
        raise InteropError(f"{path} nests more than {MAX_NESTING} deep. Save the state dict alone.")
    if not isinstance(value, int | float | str):  # Vocabularies and loss histories are long.
        yield ".".join(map(str, keys)), value, in_optimiser
    if isinstance(value, Mapping | list | tuple):
        in_optimiser |= isinstance(value, Mapping) and "param_groups" in value
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(path, item, (*keys, key), in_optimiser)


def _to_numpy(tensor: Any) -> np.ndarray:
    if tensor.is_meta:
        raise InteropError(
            "The weights are on the meta device and have no values. Load them first."
        )
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    narrow = tensor.is_floating_point() and str(tensor.dtype) not in _NUMPY_FLOATS
    return (tensor.float() if narrow else tensor).numpy(force=True)
