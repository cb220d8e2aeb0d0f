"""What several readers do with the arrays of one cell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from interop._description import Cell, Kind
from interop._errors import InteropError, UnsupportedError
from interop._gates import Convention, join_biases, reorder


def as_weights(name: str, array: np.ndarray) -> np.ndarray:
    """`array` in at least float32, so that summing biases rounds no further than the source."""
    if array.dtype.kind in "biucSUO":
        raise UnsupportedError(
            f"{name} holds {array.dtype} values, as quantised weights do. "
            "Use the model as it was before quantisation."
        )
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def check_shapes(
    layer: str, arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Refuses a layer whose `arrays` lack one of `shapes` or differ from it."""
    for name, shape in shapes.items():
        if name not in arrays:
            raise InteropError(f"{layer} lacks its tensor {name}. Save all of the layer's weights.")
        if arrays[name].shape != shape or 0 in shape:
            raise InteropError(
                f"{layer} has {name} of shape {arrays[name].shape}, but its other weights need "
                f"{shape}. It is not a standard recurrent layer, or the file is damaged."
            )


def cell_from_rows(
    kind: Kind,
    convention: Convention,
    kernels: tuple[np.ndarray, np.ndarray],
    biases: tuple[np.ndarray, np.ndarray] | None,
    *,
    reset_after: bool = True,
    **options: Any,
) -> Cell:
    """A cell from input and recurrent weights with gates along the rows, as in cuDNN and ONNX."""
    kernel, recurrent_kernel = (reorder(array.T, kind, source=convention) for array in kernels)
    bias = hidden_bias = None
    if biases is not None:
        first, second = (reorder(array, kind, source=convention) for array in biases)
        bias, hidden_bias = join_biases(first, second, kind, reset_after=reset_after)
    return Cell(
        kind=kind,
        kernel=kernel,
        recurrent_kernel=recurrent_kernel,
        bias=bias,
        hidden_bias=hidden_bias,
        reset_after=reset_after,
        **options,
    )
