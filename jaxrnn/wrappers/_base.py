"""What wrappers share."""

from typing import Any

from jaxrnn._context import Context
from jaxrnn._types import PyTree
from jaxrnn.cells._base import Cell
from jaxrnn.cells._foreign import adapt


class Wrapper(Cell):
    """A cell around `.cell`, whose carry is that cell's carry."""

    def __init__(self, cell: Any) -> None:
        adapt(cell)
        self.cell = cell

    @property
    def inner(self) -> Cell:
        return adapt(self.cell)

    @property
    def inner_cells(self) -> tuple[Cell, ...]:
        return (self.inner,)

    @property
    def num_feature_axes(self) -> Any:
        return self.cell.num_feature_axes

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        return self.inner.start(inputs, context)
