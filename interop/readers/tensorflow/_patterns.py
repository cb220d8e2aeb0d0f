"""Recognises the few operations that together make an activation, a clip, a slice or a dropout."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from interop.readers.tensorflow._constants import Constants, split_bounds, strided_index
from interop.readers.tensorflow._dataflow import Dataflow, Tensor, operand_orders

_ACTIVATIONS = {
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Relu": "relu",
    "Relu6": "relu6",
    "Elu": "elu",
    "Selu": "selu",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Exp": "exponential",
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
}
_FEATURE_AXES = ([1], [-1])  # Of the [batch, features] tensors of one step.


class Activation(NamedTuple):
    name: str
    argument: Tensor


@dataclass(frozen=True)
class Dropped:
    """Inverted dropout of `source`.

    Attributes:
        rate: None where it is fed at run time.
        scaled: `source` over the probability of keeping, where the operation itself masks that.
    """

    source: Tensor
    rate: float | None
    noise: Tensor | None
    scaled: Tensor | None = None


class Patterns:
    """
    Attributes:
        dropouts: Every tensor that equals another one at inference.
    """

    def __init__(self, flow: Dataflow, constants: Constants) -> None:
        self.flow, self.constants = flow, constants
        self.dropouts: dict[Tensor, Dropped] = {}
        for node in flow.nodes:
            if node.op in ("Mul", "Select", "Cond") and (found := self._dropout(Tensor(node))):
                self.dropouts[Tensor(node)] = found
        self._noise_uses = Counter(item.noise for item in self.dropouts.values())

    def activations(self, tensor: Tensor) -> list[Activation]:
        """Each way to read `tensor` as a function of something, with the identity last."""
        found = self._activation(tensor)
        return [*([found] if found else []), Activation("linear", tensor)]

    def clipped(self, tensor: Tensor) -> tuple[Tensor, float] | None:
        """What `tensor` clips, and the limit, if that is the same on both sides."""
        bounded = self._bounded(tensor)
        if bounded and bounded[2] > 0 and bounded[1] == -bounded[2]:
            return bounded[0], bounded[2]
        return None

    def concatenated(
        self, tensor: Tensor, axes: tuple[list[int], ...] = _FEATURE_AXES
    ) -> list[Tensor]:
        """The pieces that `tensor` joins along its features; none if it does not."""
        if tensor.op == "ConcatV2" and self.constants.integers(tensor.inputs[-1]) in axes:
            return tensor.inputs[:-1]
        if tensor.op == "Concat" and self.constants.integers(tensor.inputs[0]) in axes:
            return tensor.inputs[1:]
        return []

    def sliced(self, tensor: Tensor) -> Tensor | None:
        """The tensor of which `tensor` may be some columns."""
        if tensor.op in ("Split", "SplitV", "Slice", "StridedSlice"):
            return tensor.inputs[tensor.op == "Split"]
        return None

    def columns(self, tensor: Tensor, total: int) -> slice | None:
        """Which of the `total` columns of `sliced(tensor)` it takes, if it takes every row."""
        values = [
            self.constants.integers(item) for item in tensor.inputs if item != self.sliced(tensor)
        ]
        operands = [value for value in values if value is not None]
        if len(operands) < len(values):
            return None
        if tensor.op == "Split" and operands[0] in _FEATURE_AXES:
            width = total // tensor.node.attribute("num_split")
            return slice(tensor.port * width, (tensor.port + 1) * width)
        if tensor.op == "SplitV" and operands[1] in _FEATURE_AXES:
            return slice(*split_bounds(operands[0], total)[tensor.port : tensor.port + 2])
        if tensor.op == "Slice" and len(operands[0]) == 2:
            (row, start), (rows, size) = operands
            return (
                slice(start, None if size < 0 else start + size) if (row, rows) == (0, -1) else None
            )
        if tensor.op == "StridedSlice" and len(operands[0]) == 2:
            taken, columns = strided_index(tensor.node, *operands)
            if taken in (..., slice(None, None, 1)) and isinstance(columns, slice):
                return columns if columns.step == 1 else None
        return None

    def undropped(self, tensor: Tensor) -> Tensor:
        while tensor in self.dropouts:
            tensor = self.dropouts[tensor].source
        return tensor

    def is_variational(self, dropped: Dropped) -> bool:
        """Whether the noise is drawn once: before the loop, or for several unrolled steps."""
        if dropped.noise is None:
            return False
        if dropped.source.node.loops:
            return not dropped.noise.node.loops
        return self._noise_uses[dropped.noise] > 1

    def _activation(self, tensor: Tensor) -> Activation | None:
        equals = self.constants.equals
        if tensor.op in _ACTIVATIONS:
            return Activation(_ACTIVATIONS[tensor.op], tensor.inputs[0])
        if tensor.op == "LeakyRelu":
            usual = math.isclose(tensor.node.attribute("alpha", 0.2), 0.2, rel_tol=1e-6)
            return Activation("leaky_relu", tensor.inputs[0]) if usual else None
        for scaled, x in operand_orders(tensor, "Maximum"):
            if self._other_operand(scaled, "Mul", 0.2) == x:
                return Activation("leaky_relu", x)
        for gate, x in operand_orders(tensor, "Mul"):
            if gate.op == "Sigmoid" and x in (
                gate.inputs[0],
                self._other_operand(gate.inputs[0], "Mul", 1),
            ):
                return Activation("silu", x)
        if (
            tensor.op == "RealDiv"
            and tensor.inputs[0].op == "Relu6"
            and equals(tensor.inputs[1], 6)
        ):
            shifted = self._other_operand(tensor.inputs[0].inputs[0], "Add", 3)
            return shifted and Activation("hard_sigmoid_keras3", shifted)
        bounded = self._bounded(tensor)
        if bounded and bounded[1:] == (-1, 1):
            return Activation("hard_tanh", bounded[0])
        if bounded and bounded[1:] == (0, 1):
            line = self._other_operand(bounded[0], "Add", 0.5)
            argument = line and self._other_operand(line, "Mul", 0.2)
            return argument and Activation("hard_sigmoid_keras2", argument)
        return None

    def _other_operand(self, tensor: Tensor, op: str, number: float) -> Tensor | None:
        orders = operand_orders(tensor, op)
        return next((x for x, other in orders if self.constants.equals(other, number)), None)

    def _bounded(self, tensor: Tensor) -> tuple[Tensor, float, float] | None:
        if tensor.op == "ClipByValue":
            x, *limits = tensor.inputs
        elif tensor.op in ("Maximum", "Minimum"):
            inner = tensor.inputs[0]
            if {tensor.op, inner.op} != {"Maximum", "Minimum"}:
                return None
            x, limits = inner.inputs[0], [tensor.inputs[1], inner.inputs[1]]
            limits = limits if tensor.op == "Maximum" else limits[::-1]
        else:
            return None
        low, high = map(self.constants.scalar, limits)
        return None if low is None or high is None else (x, low, high)

    def _dropout(self, tensor: Tensor) -> Dropped | None:
        if tensor.op == "Cond":  # On a training flag.
            for dropped, plain in (tensor.inputs[1:], tensor.inputs[:0:-1]):
                if dropped in self.dropouts and self.dropouts[dropped].source == plain:
                    return replace(self.dropouts[dropped], scaled=None)
            return None
        if tensor.op == "Select":
            mask, scaled, other = tensor.inputs
            return self._masked(scaled, mask) if self.constants.equals(other, 0) else None
        for x, mask in operand_orders(tensor, "Mul"):
            if found := self._masked(x, mask):
                return found
            ones = self.undropped(mask)  # Keras multiplies by dropped ones.
            if ones.op == "OnesLike" or (
                ones.op == "Fill" and self.constants.equals(ones.inputs[1], 1)
            ):
                inner = self.dropouts.get(mask, Dropped(x, 0.0, None))
                return Dropped(x, inner.rate, inner.noise)
        return None

    def _masked(self, scaled: Tensor, mask: Tensor) -> Dropped | None:
        """`scaled` must be a tensor divided by the probability with which `mask` keeps."""
        mask = mask.inputs[0] if mask.op == "Cast" else mask
        if scaled.op not in ("Mul", "RealDiv") or mask.op not in ("Floor", "GreaterEqual"):
            return None
        orders = operand_orders(mask.inputs[0], "Add") if mask.op == "Floor" else [mask.inputs]
        draws = [(noise, share) for draw, share in orders if (noise := self._uniform(draw))]
        if not draws:
            return None
        (noise, share), (x, factor) = draws[0], scaled.inputs
        number, scale = self.constants.scalar(share), self.constants.scalar(factor)
        if number is not None and scale is not None:
            keep = number if mask.op == "Floor" else 1 - number
            if not 0 < keep <= 1:
                return None
            exact = math.isclose(scale, 1 / keep if scaled.op == "Mul" else keep, rel_tol=1e-4)
            return Dropped(x, round(1 - keep, 6), noise, scaled) if exact else None
        divisor = factor if scaled.op == "RealDiv" else self._reciprocal(factor)
        if mask.op == "GreaterEqual" and divisor is not None:
            divisor = self.complement(divisor)
        return Dropped(x, None, noise, scaled) if divisor == share else None

    def complement(self, tensor: Tensor) -> Tensor | None:
        """x, if `tensor` is 1 - x."""
        if tensor.op == "Sub" and self.constants.equals(tensor.inputs[0], 1):
            return tensor.inputs[1]
        return None

    def _reciprocal(self, tensor: Tensor) -> Tensor | None:
        if tensor.op == "RealDiv" and self.constants.equals(tensor.inputs[0], 1):
            return tensor.inputs[1]
        return tensor.inputs[0] if tensor.op == "Reciprocal" else None

    def _uniform(self, tensor: Tensor) -> Tensor | None:
        """The draw, if `tensor` is uniform on [0, 1), which is written as `u * (1 - 0) + 0`."""
        tensor = self._other_operand(tensor, "Add", 0) or tensor
        tensor = self._other_operand(tensor, "Mul", 1) or tensor
        return tensor if tensor.op == "RandomUniform" else None
