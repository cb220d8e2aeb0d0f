"""Finds each application of a cell in a graph by its equations. Names play no part.

One step does not always show which tensor is fed back, so every reading of it is returned, and
`_threads` keeps the one that the next step bears out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from interop._gates import GATE_ORDERS
from interop.readers.tensorflow._affine import Affine, read_affine, weight_matrix
from interop.readers.tensorflow._dataflow import Node, Tensor, operand_orders
from interop.readers.tensorflow._equations import Equations, Gate
from interop.readers.tensorflow._patterns import Patterns

FUSED_OPS = ("BlockLSTM", "BlockLSTMV2")  # They run a whole sequence.
BLOCK_OPS = ("LSTMBlockCell", "GRUBlockCell", *FUSED_OPS)
# Only for these is 1 - f(x) the same as f(-x).
_SYMMETRIC_GATES = ("sigmoid", "hard_sigmoid_keras2", "hard_sigmoid_keras3")


@dataclass(frozen=True, eq=False)
class Step:
    """
    Attributes:
        anchor: The node that all readings of this step have in common.
        before, after: The leaves of the state, `(c, h)` or `(h,)`.
        weights: The tensors that gave the arrays, a kernel first.
        usual_order: One kernel takes the input and then the state, as in TensorFlow's own cells.
    """

    anchor: Node
    equations: Equations
    input: Tensor
    before: tuple[Tensor, ...]
    after: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    usual_order: bool = True

    @property
    def output(self) -> Tensor:
        return self.after[-1]


def find_steps(patterns: Patterns) -> list[Step]:
    steps: list[Step] = []
    for node in patterns.flow.nodes:
        if node.op == "GRUBlockCell":
            steps += _block_gru(patterns, node)
        elif node.op in BLOCK_OPS:
            steps += _block_lstm(patterns, node)
        else:
            for match in (_lstm, _gru, _simple):
                steps += match(patterns, Tensor(node))
    return [step for step in steps if step.equations.fits()]


def _gates(
    patterns: Patterns, tensor: Tensor, memory: Tensor | None = None
) -> Iterator[tuple[str, Affine]]:
    """Each reading of `tensor` as a function of a weighted sum."""
    for name, argument in patterns.activations(tensor):
        if (affine := read_affine(patterns, argument, memory)) and affine.products:
            yield name, affine
    # TensorFlow's GRU applies the function to both gates and then splits them.
    if (joint := patterns.sliced(tensor)) is not None:
        for name, argument in patterns.activations(joint)[:-1]:
            affine = None if "softmax" in name else read_affine(patterns, argument)
            if affine is None or not affine.products or affine.gated:
                continue
            if taken := patterns.columns(tensor, affine.width):
                yield name, affine.columns(taken)


def _split(
    patterns: Patterns, sums: Sequence[Affine], x: Tensor, h: Tensor, width: int
) -> list[Gate] | None:
    """The gates, if each of `sums` weights `x` and `h`, of this `width`, and nothing else."""
    gates = []
    wanted = [patterns.undropped(x), patterns.undropped(h)]
    for affine in sums:
        operands = [patterns.undropped(operand) for operand in affine.operands]
        if affine.gated or operands not in (wanted, wanted[::-1]):
            return None
        if not (kernels := affine.kernels(int(operands == wanted), width)):
            return None
        gates.append(Gate(*kernels, affine.bias, affine.peephole))
    return gates


def _roles(affine: Affine) -> list[tuple[Tensor, Tensor, bool]]:
    """Either operand as the state: `(input, state, whether that is the usual order)`."""
    if len(operands := affine.operands) != 2:
        return []
    return [
        (operands[0], operands[1], len(affine.products) == 1),
        (operands[1], operands[0], False),
    ]


def _weights(sums: Sequence[Affine]) -> tuple[Tensor, ...]:
    return tuple(weight for affine in sums for weight in affine.weights)


def _simple(patterns: Patterns, h_new: Tensor) -> Iterator[Step]:
    for activation, affine in _gates(patterns, h_new):
        for x, h, usual in _roles(affine):
            if gates := _split(patterns, [affine], x, h, affine.width):
                equations = Equations("simple", tuple(gates), {"activation_fn": activation})
                yield Step(h_new.node, equations, x, (h,), (h_new,), affine.weights, usual)


def _lstm(patterns: Patterns, hidden: Tensor) -> Iterator[Step]:
    """`hidden` is o * activation(c'), where c' = clip(f * c + i * activation(g))."""
    for output_gate, squashed in operand_orders(hidden, "Mul"):
        for activation, c_new in patterns.activations(squashed):
            total, cell_clip = patterns.clipped(c_new) or (c_new, None)
            for kept, added in operand_orders(total, "Add"):
                for (f, c), (i, g) in product(*(operand_orders(t, "Mul") for t in (kept, added))):
                    gates = ((i, c), (f, c), (g, None), (output_gate, c_new))
                    for found in product(*(_gates(patterns, *gate) for gate in gates)):
                        names, sums = zip(*found, strict=True)
                        if names == (names[0], names[0], activation, names[0]):
                            options = {
                                "gate_fn": names[0],
                                "activation_fn": activation,
                                "cell_clip": cell_clip,
                            }
                            yield from _lstm_readings(patterns, hidden, sums, c, c_new, options)


def _lstm_readings(
    patterns: Patterns,
    hidden: Tensor,
    sums: Sequence[Affine],
    c: Tensor,
    c_new: Tensor,
    options: dict[str, Any],
) -> Iterator[Step]:
    """A product with `hidden` may be the projection or the next layer; what is fed back tells."""
    ends: list[tuple[Tensor, np.ndarray | None, float | None, tuple[Tensor, ...]]] = []
    ends.append((hidden, None, None, ()))
    for projected in patterns.flow.consumers(hidden, "MatMul"):
        matrix = weight_matrix(patterns, projected)
        if matrix is not None and len(matrix) == sums[0].width:
            near = patterns.flow.consumers(projected, "Minimum", "Maximum", "ClipByValue")
            near += [far for item in near for far in patterns.flow.consumers(item)]
            clips = [(end, found) for end in near if (found := patterns.clipped(end))]
            limits = [(end, limit) for end, (source, limit) in clips if source == projected]
            for end, limit in [(projected, None), *limits]:
                ends.append((end, matrix, limit, (projected.inputs[1],)))
    for (h_new, projection, limit, more), (x, h, usual) in product(ends, _roles(sums[0])):
        width = sums[0].width if projection is None else projection.shape[1]
        if gates := _split(patterns, sums, x, h, width):
            equations = Equations(
                "lstm", tuple(gates), options | {"projection_clip": limit}, None, projection
            )
            weights = _weights(sums) + more
            yield Step(hidden.node, equations, x, (c, h), (c_new, h_new), weights, usual)


def _gru(patterns: Patterns, h_new: Tensor) -> Iterator[Step]:
    """`h_new` is z * h + (1 - z) * n, or the same with z and 1 - z exchanged."""
    for kept, added in operand_orders(h_new, "Add"):
        for (old, h), (new, n) in product(*(operand_orders(t, "Mul") for t in (kept, added))):
            takes_new = patterns.complement(old) == new
            if not takes_new and patterns.complement(new) != old:
                continue
            updates = _gates(patterns, new if takes_new else old)
            for (gate_fn, update), (activation, candidate) in product(updates, _gates(patterns, n)):
                if takes_new and gate_fn not in _SYMMETRIC_GATES:
                    continue
                for x, r, last, hidden_bias in _candidates(patterns, candidate, h):
                    for name, reset in _gates(patterns, r):
                        gates = _split(patterns, [reset, update], x, h, update.width)
                        if gates and name == gate_fn:
                            options = {
                                "gate_fn": gate_fn,
                                "activation_fn": activation,
                                "reset_after": candidate.gated is not None,
                            }
                            equations = Equations(
                                "gru", (*gates, last), options, hidden_bias, None, takes_new
                            )
                            weights = _weights([reset, update, candidate])
                            yield Step(h_new.node, equations, x, (h,), (h_new,), weights)


def _candidates(
    patterns: Patterns, candidate: Affine, h: Tensor
) -> Iterator[tuple[Tensor, Tensor, Gate, np.ndarray | None]]:
    """The input, the reset gate, the candidate's weights and its hidden bias."""
    h = patterns.undropped(h)
    if candidate.gated:
        r, inner = candidate.gated
        (own, *others), recurrent = candidate.products, inner.products[0]
        if not others and patterns.undropped(recurrent.operand) == h:
            yield own.operand, r, Gate(own.matrix, recurrent.matrix, candidate.bias), inner.bias
        return
    for x, scaled, _ in _roles(candidate):
        gates = _split(patterns, [candidate], x, scaled, candidate.width)
        for r, state in operand_orders(scaled, "Mul"):
            if gates and patterns.undropped(state) == h:
                yield x, r, gates[0], None


def _block_gates(kernel: np.ndarray, bias: np.ndarray, count: int) -> list[Gate]:
    width = kernel.shape[1] // count
    blocks = zip(np.split(kernel, count, axis=1), np.split(bias, count), strict=True)
    return [Gate(block[:-width], block[-width:], part) for block, part in blocks]


def _block_lstm(patterns: Patterns, node: Node) -> Iterator[Step]:
    x, c, h, kernel, *peepholes, bias = node.inputs[node.op in FUSED_OPS :]
    weights = (kernel, bias, *(peepholes if node.attribute("use_peephole") else ()))
    values: list[Any] = [patterns.constants.value(weight) for weight in weights]
    if any(value is None for value in values):
        return
    # The second version has another gate order, no forget bias and no clip by default.
    second = node.op == "BlockLSTMV2"
    order = GATE_ORDERS["jaxrnn" if second else "tf1"]["lstm"]
    gates = dict(zip(order, _block_gates(values[0], values[1], 4), strict=True))
    forget_bias = np.float32(0 if second else node.attribute("forget_bias", 1))
    gates["f"] = gates["f"]._replace(bias=np.split(values[1], 4)[order.index("f")] + forget_bias)
    for name, peephole in zip("ifo", values[2:], strict=False):
        gates[name] = gates[name]._replace(peephole=peephole)
    clip = node.attribute("cell_clip", 0 if second else 3.0)
    ordered = tuple(gates[name] for name in GATE_ORDERS["jaxrnn"]["lstm"])
    equations = Equations("lstm", ordered, {"cell_clip": clip if clip > 0 else None})
    yield Step(node, equations, x, (c, h), (Tensor(node, 1), Tensor(node, 6)), weights)


def _block_gru(patterns: Patterns, node: Node) -> Iterator[Step]:
    x, h, *weights = node.inputs
    values: list[Any] = [patterns.constants.value(weight) for weight in weights]
    if all(value is not None for value in values):
        gates = (*_block_gates(values[0], values[2], 2), *_block_gates(values[1], values[3], 1))
        equations = Equations("gru", gates, {"reset_after": False})
        yield Step(node, equations, x, (h,), (Tensor(node, 3),), tuple(weights))
