"""Lets Keras load a large model in twice its size. Left alone, it takes four times."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from interop._extras import require

_PIECE = 1 << 22  # Elements.


def unset_initialiser(package: Any) -> Any:
    """Writes nothing, so that memory is first taken for the file's weights."""
    if package.backend.backend() != "tensorflow":
        return package.initializers.Zeros
    tf = require("tensorflow", "Verifying")

    class Unset(package.initializers.Initializer):
        def __call__(self, shape: Any, dtype: Any = None, **_: Any) -> Any:
            return tf.raw_ops.Empty(shape=tf.constant(shape, tf.int32), dtype=dtype, init=False)

    return Unset


def assign_in_pieces(model: Any) -> None:
    """TensorFlow copies a NumPy array twice on its way into a variable."""
    tf = require("tensorflow", "Verifying")
    for weight in model.weights:
        variable = weight if isinstance(weight, tf.Variable) else weight.value
        if isinstance(variable, tf.Variable) and variable.shape.num_elements() > _PIECE:
            weight.assign = partial(_assign, variable)


def _assign(variable: Any, value: Any) -> None:
    value = np.asarray(value)
    variable.shape.assert_is_compatible_with(value.shape)
    rows = max(1, _PIECE * len(value) // value.size)
    for start in range(0, len(value), rows):
        piece = value[start : start + rows].astype(variable.dtype.as_numpy_dtype, copy=False)
        # Assigning to a slice would copy the whole variable each time.
        variable.scatter_nd_update(np.arange(start, start + len(piece))[:, None], piece)
