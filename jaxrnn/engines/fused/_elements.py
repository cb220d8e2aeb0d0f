"""The elements that a thread owns, each one unit of one row, and their traffic to global memory.

An element beyond the layer's last row or unit repeats that one's work, so nothing needs padding.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._types import Array, PyTree
from jaxrnn.engines.fused import _mosaic
from jaxrnn.engines.fused._mosaic import Index, Ref
from jaxrnn.engines.fused._plan import Plan
from jaxrnn.engines.fused._team import Place, deal, split

FETCHED_AHEAD = 3
_STAGES = FETCHED_AHEAD + 1


def staging_types(plan: Plan, streams: dict[str, Array]) -> dict[str, jax.ShapeDtypeStruct]:
    """`[stage, gate, element]`, in shared memory."""
    return {
        name: jax.ShapeDtypeStruct((_STAGES, stream.shape[3], plan.rows * plan.units), stream.dtype)
        for name, stream in streams.items()
    }


class _Element(NamedTuple):
    number: Array
    row: Array
    unit: Array


class Elements:
    """Values are lists with an entry for each element.

    Attributes:
        any: Whether this thread has elements at all.
        in_block: Their rows and units, counted from the block's first.
    """

    def __init__(
        self,
        plan: Plan,
        place: Place,
        sources: dict[str, Ref],
        sinks: dict[str, Ref],
        staged: dict[str, Ref],
        descending: bool,
    ) -> None:
        self.sources, self.sinks, self.staged, self.descending = sources, sinks, staged, descending
        _, rows, self.steps, _, units = next(iter(sinks.values())).shape
        self.sweep = place.sweep
        self.any, numbers = deal(plan.rows * plan.units, place.thread, plan.threads)
        self.in_block = [split(number, plan.units) for number in numbers]
        self.elements = [
            _Element(
                number,
                jnp.minimum(place.share * plan.rows + row, rows - 1),
                jnp.minimum(place.block * plan.units + unit, units - 1),
            )
            for number, (row, unit) in zip(numbers, self.in_block, strict=True)
        ]

    def load_vectors(self, refs: PyTree) -> list[PyTree]:
        return [_load_gates(refs, self.sweep, e.unit) for e in self.elements]

    def load_state(self, refs: PyTree) -> list[PyTree]:
        def load(e: _Element) -> PyTree:
            return jax.tree.map(lambda ref: _mosaic.load(ref, (self.sweep, e.row, e.unit))[0], refs)

        return list(map(load, self.elements))

    def fetch(self, turn: Array) -> None:
        stage, turn = split(turn, _STAGES)[1], jnp.minimum(turn, self.steps - 1)
        _mosaic.fetch(
            [
                (self.sources[name], self._index(turn, e, gate), buffer, (stage, gate, e.number))
                for name, buffer in self.staged.items()
                for e in self.elements
                for gate in range(buffer.shape[1])
            ]
        )

    def read(self, turn: Array) -> list[PyTree]:
        """A thread reads only what it has fetched itself, so no barrier is needed."""
        _mosaic.await_fetches(FETCHED_AHEAD - 1)
        return [_load_gates(self.staged, split(turn, _STAGES)[1], e.number) for e in self.elements]

    def write(self, turn: Array, written: list[PyTree]) -> None:
        for e, streams in zip(self.elements, written, strict=True):
            for name, values in streams.items():
                for gate, value in enumerate(values):
                    _mosaic.store(self.sinks[name], self._index(turn, e, gate), [value])

    def finish(self, refs: PyTree, states: list[PyTree]) -> None:
        _mosaic.await_fetches(0)
        for e, state in zip(self.elements, states, strict=True):
            for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(state), strict=True):
                _mosaic.store(ref, (self.sweep, e.row, e.unit), [value])

    def _index(self, turn: Array, e: _Element, gate: int) -> Index:
        return self.sweep, e.row, self.steps - 1 - turn if self.descending else turn, gate, e.unit


def _load_gates(refs: PyTree, first: Array, last: Array) -> PyTree:
    def load(ref: Ref) -> list[Array]:
        return [_mosaic.load(ref, (first, gate, last))[0] for gate in range(ref.shape[1])]

    return jax.tree.map(load, refs)
