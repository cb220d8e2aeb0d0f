"""How a layer is spread over the blocks of a Hopper cluster.

A cluster owns `ROWS` rows of the batch, and each block a group of `UNITS` units, whose recurrent
weights stay on chip. Above `_MOST_PEERS` groups these no longer fit. Then two replicas run each
group: both do its elementwise work, and each holds half of its weights.
"""

from __future__ import annotations

import math
from typing import NamedTuple

UNITS, ROWS = 64, 16
TILE = (UNITS, ROWS)
TILE_BYTES = 4 * UNITS * ROWS

_MOST_PEERS = 4
MOST_UNITS = 2 * _MOST_PEERS * UNITS  # Sixteen blocks, the largest cluster.
MOST_ROWS = 65535 * ROWS  # The largest grid.

_SHARED_BYTES = 224 * 1024  # Of 227 KB. Barriers, alignment and reductions take the rest.
_WEIGHT_REGISTERS = 128  # Of a thread's 255.
_MOST_STAGES = 3


def padded_rows(rows: int) -> int:
    return math.ceil(rows / ROWS) * ROWS


def padded_units(units: int) -> int:
    size = UNITS if units <= _MOST_PEERS * UNITS else 2 * UNITS
    return math.ceil(units / size) * size


class Plan(NamedTuple):
    """
    Attributes:
        groups: How many groups of units there are.
        product_gates, operand_gates: How many tiles a step takes from the product and gives to it.
        tiles_read, tiles_written: The same for the streams.
    """

    groups: int
    product_gates: int
    operand_gates: int
    tiles_read: int
    tiles_written: int

    @property
    def replicas(self) -> int:
        return 1 if self.groups <= _MOST_PEERS else 2

    @property
    def blocks(self) -> int:
        return self.groups * self.replicas

    @property
    def peers(self) -> int:
        """With how many blocks each exchanges one tile in a step."""
        return self.groups // self.replicas

    @property
    def gathers(self) -> bool:
        """Whether blocks gather operands and then multiply, or multiply and scatter partial sums.

        Either way only the side with one gate travels.
        """
        return self.operand_gates == 1

    @property
    def pieces(self) -> int:
        """A block's weights are this many matrices of `[UNITS, depth]`, 16 bits each."""
        return self.product_gates if self.gathers else self.peers

    @property
    def depth(self) -> int:
        return UNITS * (self.peers if self.gathers else self.operand_gates)

    @property
    def pieces_in_registers(self) -> int:
        return min(self.pieces, _WEIGHT_REGISTERS // (self.depth // 4))

    @property
    def stages(self) -> int:
        """For how many steps ahead the streams are fetched."""
        weights = 2 * self.depth * ((self.pieces - self.pieces_in_registers) * UNITS + ROWS)
        mail = 2 * (self.peers + (self.replicas - 1) * self.product_gates)
        free_tiles = (_SHARED_BYTES - weights) // TILE_BYTES - mail - self.tiles_written
        return min(_MOST_STAGES, free_tiles // self.tiles_read)
