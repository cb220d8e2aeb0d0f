"""Reads what goes into a gate as a sum of products with weights, however the graph spells it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from interop.readers.tensorflow._dataflow import Tensor, operand_orders
from interop.readers.tensorflow._patterns import Patterns

_MAX_DEPTH = 10  # Of the sums and slices between a product and its gate.


class Product(NamedTuple):
    """`operand @ matrix`. The operand joins two `pieces`, or is the only one."""

    operand: Tensor
    pieces: tuple[Tensor, ...]
    matrix: np.ndarray


@dataclass(frozen=True, eq=False)
class Affine:
    """`sum(products) + bias + peephole * memory + reset * inner`.

    Attributes:
        gated: `(reset, inner)`.
        weights: The tensors that gave the arrays.
    """

    products: tuple[Product, ...] = ()
    bias: np.ndarray | None = None
    peephole: np.ndarray | None = None
    gated: tuple[Tensor, Affine] | None = None
    weights: tuple[Tensor, ...] = ()

    @property
    def operands(self) -> list[Tensor]:
        """The pieces of a lone product, or the operand of each of two."""
        if len(self.products) == 1:
            return list(self.products[0].pieces)
        return [product.operand for product in self.products]

    @property
    def width(self) -> int:
        return self.products[0].matrix.shape[1]

    def columns(self, taken: slice) -> Affine:
        products = tuple(item._replace(matrix=item.matrix[:, taken]) for item in self.products)
        bias = self.bias if self.bias is None or self.bias.size == 1 else self.bias[taken]
        return replace(self, products=products, bias=bias)

    def kernels(self, at: int, width: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The matrices of the other operand and of operand number `at`, which has this `width`."""
        if len(self.products) == 2:
            other, own = self.products[1 - at].matrix, self.products[at].matrix
        else:
            matrix = self.products[0].matrix
            other, own = (
                (matrix[:-width], matrix[-width:]) if at else (matrix[width:], matrix[:width])
            )
        return (
            (other, own)
            if len(own) == width and other.size and other.shape[1] == own.shape[1]
            else None
        )


def read_affine(
    patterns: Patterns, tensor: Tensor, memory: Tensor | None = None, depth: int = 0
) -> Affine | None:
    """`tensor` as an `Affine` of at most two operands, with peepholes to `memory` alone."""
    if depth > _MAX_DEPTH:
        return None
    # Before constants, because the first memory of an unrolled graph is a constant too.
    for weight, other in operand_orders(tensor, "Mul"):
        if other == memory and (peephole := patterns.constants.vector(weight)) is not None:
            return Affine(peephole=peephole, weights=(weight,))
    if tensor.op == "MatMul":
        return _product(patterns, tensor)
    if tensor.op == "Add":
        first = read_affine(patterns, tensor.inputs[0], memory, depth + 1)
        second = first and read_affine(patterns, tensor.inputs[1], memory, depth + 1)
        return first and second and _sum(first, second)
    if (bias := patterns.constants.vector(tensor)) is not None:
        return Affine(bias=bias, weights=(tensor,))
    if (source := patterns.sliced(tensor)) is not None:
        whole = read_affine(patterns, source, None, depth + 1)
        if whole is None or not whole.products or whole.gated:
            return None
        taken = patterns.columns(tensor, whole.width)
        return taken and whole.columns(taken)
    for reset, other in operand_orders(tensor, "Mul"):
        is_gate = len(patterns.activations(patterns.sliced(reset) or reset)) > 1
        inner = is_gate and read_affine(patterns, other, None, depth + 1)
        if inner and len(inner.products) == 1 and not inner.gated:
            return Affine(gated=(reset, inner), weights=inner.weights)
    return None


def weight_matrix(patterns: Patterns, product: Tensor) -> np.ndarray | None:
    """What a `MatMul` multiplies its first input by."""
    matrix = patterns.constants.value(product.inputs[1])
    if matrix is None or matrix.ndim != 2 or product.node.attribute("transpose_a"):
        return None
    return matrix.T if product.node.attribute("transpose_b") else matrix


def _product(patterns: Patterns, tensor: Tensor) -> Affine | None:
    if (matrix := weight_matrix(patterns, tensor)) is None:
        return None
    operand, weight = tensor.inputs
    pieces = patterns.concatenated(operand)
    pieces = pieces if len(pieces) == 2 else [operand]
    return Affine((Product(operand, tuple(pieces), matrix),), weights=(weight,))


def _sum(a: Affine, b: Affine) -> Affine | None:
    products = a.products + b.products
    widths = {product.matrix.shape[1] for product in products}
    if len(products) > 2 or len(widths) > 1 or (a.gated and b.gated):
        return None
    return Affine(
        products,
        _add(a.bias, b.bias),
        _add(a.peephole, b.peephole),
        a.gated or b.gated,
        a.weights + b.weights,
    )


def _add(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    if a is None or b is None:
        return b if a is None else a
    return np.add(a, b, dtype=np.promote_types(a.dtype, np.float32))
