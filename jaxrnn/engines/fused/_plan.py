"""How a layer is spread over the GPU.

A team of blocks owns some rows of the batch for the whole sequence. Each block of the team owns a
share of the units, and keeps their recurrent weights in its registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

WARP = 32
MOST_UNITS = 1024
_MOST_ELEMENTS = 512  # Of a block: its rows times its units.
# A cluster lies within one group of processors, so some stay idle.
_SHARE_FOR_CLUSTERS = 0.85
# By the widest layer that they serve: `Plan.units`, `warps`, the fewest `slabs`, and `clustered`.
_LAYOUTS = {
    64: (64, 4, 1, False),
    128: (128, 8, 1, False),
    256: (64, 8, 1, True),
    512: (32, 8, 1, False),
    MOST_UNITS: (16, 8, 4, False),
}
LARGEST_TEAM = MOST_UNITS // _LAYOUTS[MOST_UNITS][0]


class Plan(NamedTuple):
    """
    Attributes:
        product_gates, operand_gates: How many values a unit takes from the product, and gives it.
        blocks, rows: Of a team.
        units, warps: Of a block.
        slabs: Into how many parts a block's warps cut the sum of the product.
        clustered: Whether a team is a cluster. If not, its mail goes through global memory.
    """

    product_gates: int
    operand_gates: int
    blocks: int
    rows: int
    units: int
    warps: int
    slabs: int
    clustered: bool

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def width(self) -> int:
        """The layer's units, padded."""
        return self.blocks * self.units

    @property
    def gathers(self) -> bool:
        """Whether blocks gather operands and then multiply. Only a side with one gate travels."""
        return self.blocks > 1 and self.operand_gates == 1

    @property
    def scatters(self) -> bool:
        """Whether blocks multiply their own operands and then scatter partial sums."""
        return self.blocks > 1 and not self.gathers

    @property
    def height(self) -> int:
        """A block's weights are a matrix of `[height, depth]`."""
        return self.width if self.scatters else self.product_gates * self.units

    @property
    def depth(self) -> int:
        return self.width if self.gathers else self.operand_gates * self.units

    @property
    def segment(self) -> int:
        """How many operands of a row one warp prepares at a time. They share a scale."""
        return 4 * WARP if self.gathers else self.operand_gates * min(self.units, WARP)


def choose(
    product_gates: int, operand_gates: int, units: int, rows: int, sweeps: int, processors: int
) -> Plan:
    """A step takes less time with fewer rows, so teams get as few as lets all run at once."""
    width = 64 if units <= 64 else 128 * math.ceil(units / 128)
    own, warps, slabs, clustered = next(v for most, v in _LAYOUTS.items() if width <= most)
    blocks, threads = width // own, WARP * warps
    teams = int(processors * (_SHARE_FOR_CLUSTERS if clustered else 1)) // blocks
    # Elements fill whole warps, and no thread has more of them than another that has any.
    sizes = [*range(max(own, WARP), threads + 1, max(own, WARP))]
    sizes += range(2 * threads, _MOST_ELEMENTS + 1, threads)
    size = next((n for n in sizes if sweeps * math.ceil(rows * own / n) <= teams), sizes[-1])
    plan = Plan(product_gates, operand_gates, blocks, size // own, own, warps, 1, clustered)
    slabs = 1 if plan.scatters else slabs
    while plan.height % (16 * warps // slabs):  # A warp takes whole tiles of 16 outputs.
        slabs *= 2
    return plan._replace(slabs=slabs)
