"""PyTorch's state dicts as files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from interop._extras import require
from interop._files import is_safetensors
from interop._source import Description
from interop.writers.torch._network import Network, as_tensors

_AFFINE = {"kernel": ("weight", True), "bias": ("bias", False)}
_NORM = {
    "gamma": ("weight", False),
    "beta": ("bias", False),
    "moving_mean": ("running_mean", False),
    "moving_variance": ("running_var", False),
}
# PyTorch's name for each weight, and whether its output and input axes move to the front.
_TORCH_WEIGHTS = {
    "embedding": {"embeddings": ("weight", False)},
    "dense": _AFFINE,
    "conv": _AFFINE,
    "batch_norm": _NORM,
    "layer_norm": _NORM,
}


def other_tensors(description: Description) -> tuple[dict[str, np.ndarray], list[str]]:
    """The tensors outside the recurrent layers, and the names of those left as they were."""
    tensors, converted = dict(description.tensors), {}
    for operation in description.graph.operations() if description.graph else ():
        for weight, (name, axes) in _TORCH_WEIGHTS.get(operation.kind, {}).items():
            if (array := tensors.pop(f"{operation.name}/{weight}", None)) is not None:
                moved = np.moveaxis(array, (-1, -2), (0, 1)) if axes else array
                converted[f"{operation.name}.{name}"] = moved
    return converted | tensors, list(tensors)


def write(path: Path, networks: Mapping[str, Network], others: Mapping[str, np.ndarray]) -> None:
    """`networks` by the prefix of their keys. A .safetensors file, or else `torch.save`'s."""
    arrays = {p + key: a for p, one in networks.items() for key, a in one.arrays.items()}
    arrays |= others
    if path.suffix in (".pt", ".pth"):
        require("torch", "Exporting to PyTorch").save(as_tensors(arrays), path)
        return
    from safetensors.numpy import save_file

    metadata = {
        f"{prefix}nonlinearity": one.options["nonlinearity"]
        for prefix, one in networks.items()
        if one.kind == "simple"
    }
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    save_file(contiguous, path, {"format": "pt", **metadata})


def load(path: Path) -> Any:
    """The content of a file as PyTorch itself reads it, and not as jaxrnn's reader does."""
    torch = require("torch", "Opening a PyTorch file")
    if is_safetensors(path):
        from safetensors.torch import load_file

        return load_file(path)
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)
