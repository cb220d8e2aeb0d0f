"""Small computations, written once for NumPy arrays, for graph nodes and for Keras tensors.

Each takes `op`, which applies a function of `keras.ops` by name: `op("sum", x, axis=1)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

Op = Callable[..., Any]
ALL = [None, None, None]  # A whole axis, as a slice in the key of "get_item".


def positions(op: Op, steps: Any, axis: int = 1) -> Any:
    """1, 2, 3 and so on along time, in the shape of the two-dimensional `steps`."""
    return op("cumsum", op("cast", op("ones_like", steps), dtype="int32"), axis=axis)


def within_lengths(op: Op, steps: Any, lengths: Any, axis: int = 1) -> Any:
    return op("less_equal", positions(op, steps, axis), op("expand_dims", lengths, axis=axis))


def first_feature(op: Op, sequences: Any) -> Any:
    return op("get_item", sequences, key=["...", 0])


def fill_masked(op: Op, sequences: Any, mask: Any, value: Any = 0.0) -> Any:
    return op("where", op("expand_dims", mask, axis=-1), sequences, value)


def approximate_gelu(op: Op, x: Any) -> Any:
    cubic = op("add", x, op("multiply", op("power", x, 3.0), 0.044715))
    tanh = op("tanh", op("multiply", cubic, math.sqrt(2 / math.pi)))
    return op("multiply", x, op("add", op("multiply", tanh, 0.5), 0.5))
