"""Recognises how a graph keeps the old state, and zeroes the output, of rows that have ended."""

from __future__ import annotations

from typing import NamedTuple

from interop.readers.tensorflow._dataflow import Tensor, operand_orders
from interop.readers.tensorflow._patterns import Patterns

ARRAY_READS = ("TensorArrayRead", "TensorArrayReadV2", "TensorArrayReadV3", "TensorListGetItem")
_RESHAPES = ("Tile", "Reshape", "ExpandDims", "BroadcastTo", "Squeeze", "Transpose")
# Whether a comparison of (time, lengths) says that the row has ended, and if it is written so.
_COMPARISONS = {
    "GreaterEqual": (True, 0),
    "LessEqual": (True, 1),
    "Less": (False, 0),
    "Greater": (False, 1),
}
_BOOL = 10  # In TensorFlow's DataType.


class Released(NamedTuple):
    """`value` is what a live row gets, and `held` what an ended one gets instead."""

    value: Tensor
    held: frozenset[Tensor] = frozenset()
    lengths: Tensor | None = None


def release(patterns: Patterns, tensor: Tensor) -> Released:
    """Looks through the choices that depend on a row's length, on a mask or on a finished flag.

    Any other choice, such as zoneout's random one, is part of the function and is left in place.
    """
    test = tensor.op in ("Select", "Cond") and _liveness(patterns, tensor.inputs[0])
    if not test:
        return Released(tensor)
    ended_if_true, bound = test
    ended, live = tensor.inputs[1:] if ended_if_true else tensor.inputs[:0:-1]
    inner = release(patterns, live)
    if tensor.op == "Select":
        return Released(inner.value, inner.held | {ended}, inner.lengths or bound)
    # Unrolled graphs branch on the shortest row too; past it, the other rows are still live.
    other = release(patterns, ended)
    if other.value == inner.value:
        return Released(inner.value, inner.held | other.held, inner.lengths or other.lengths)
    if bound is not None and bound.op == "Max":
        return inner._replace(held=inner.held | {ended})
    return Released(tensor)


def is_counter(patterns: Patterns, tensor: Tensor) -> bool:
    """Whether `tensor` counts a loop's iterations from zero."""
    following, equals = tensor.node.next, patterns.constants.equals
    if tensor.op != "LoopVar" or following is None or not equals(tensor.inputs[0], 0):
        return False
    return any(a == tensor and equals(b, 1) for a, b in operand_orders(following, "Add"))


def uncast(tensor: Tensor) -> Tensor:
    while tensor.op == "Cast":
        tensor = tensor.inputs[0]
    return tensor


def mask_lengths(tensor: Tensor) -> Tensor | None:
    """The lengths, if `tensor` is their `sequence_mask`, perhaps transposed and tiled."""
    tensor = _unshaped(tensor, "Cast")
    if tensor.op == "Less" and _unshaped(tensor.inputs[0], "Cast").op == "Range":
        return _unshaped(tensor.inputs[1], "Cast")
    return None


def _unshaped(tensor: Tensor, *more: str) -> Tensor:
    while tensor.op in _RESHAPES or tensor.op in more:
        tensor = tensor.inputs[0]
    return tensor


def _liveness(patterns: Patterns, predicate: Tensor) -> tuple[bool, Tensor | None] | None:
    """Whether `predicate` is true of ended rows or of live ones, and the lengths that it uses."""
    predicate = _unshaped(predicate)
    node = predicate.node
    if node.op in _COMPARISONS:
        ended, time_at = _COMPARISONS[node.op]
        time, bound = node.inputs[time_at], node.inputs[1 - time_at]
        fixed = patterns.constants.value(time)
        unrolled = fixed is not None and fixed.ndim == 0 and fixed.dtype.kind == "i"
        counted = (
            is_counter(patterns, time := uncast(time)) and time.node.loop not in bound.node.loops
        )
        if counted or (unrolled and not bound.node.loops):
            return ended, uncast(bound)
    if node.op in ARRAY_READS and _BOOL in (
        node.attribute("dtype"),
        node.attribute("element_dtype"),
    ):
        return (False, None) if is_counter(patterns, node.inputs[1]) else None
    if node.op == "LoopVar":  # The `finished` of raw_rnn and of decoders.
        return True, predicate
    return None
