"""Describes the recurrent layers of a graph, and says where each one lies in it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from interop import _description as described
from interop._hints import Hints
from interop._names import unused_name
from interop._source import Description
from interop.readers.tensorflow._constants import Constants
from interop.readers.tensorflow._directions import Directions, Pair, Run
from interop.readers.tensorflow._inline import dataflow
from interop.readers.tensorflow._inventory import Inventory
from interop.readers.tensorflow._options import Options
from interop.readers.tensorflow._patterns import Dropped, Patterns
from interop.readers.tensorflow._scopes import layer_scope
from interop.readers.tensorflow._steps import Step, find_steps
from interop.readers.tensorflow._threads import Thread, Threads
from interop.readers.tensorflow._towers import Part, Skip, Towers


class GraphLayers:
    """The recurrent layers of one graph.

    Attributes:
        description: With the layers, the refusals, and the tensors that no layer took.
        levels: Of each layer that the graph runs as a whole: its runs, from the input up.
    """

    def __init__(self, meta_graph: Any, stored: Mapping[str, np.ndarray], hints: Hints) -> None:
        flow = dataflow(meta_graph.graph_def)
        self._constants = Constants(flow, stored, meta_graph.saver_def.restore_op_name)
        self.patterns = Patterns(flow, self._constants)
        self.description = Description(format="", layers={})
        self.levels: dict[str, tuple[Run | Pair, ...]] = {}
        self.inventory = Inventory(flow, self._constants)
        self._cells: dict[Hashable, described.Cell] = {}

        threads = Threads(self.patterns, find_steps(self.patterns), self.inventory.is_standard)
        towers = Towers(self.patterns, threads)
        self._add_layers(Directions(self.patterns), towers)
        reasons = list(threads.refused)
        for thread, problem in towers.wrapped:
            reasons += self._bare_cell(thread, problem, hints)
        for name, reason in self.inventory.refusals(reasons).items():
            self.description.refused[unused_name(name, self.description.layers)] = reason
        self.description.tensors = self.inventory.other_tensors(stored)

    def _add_layers(self, directions: Directions, towers: Towers) -> None:
        stacks: list[tuple[str, list[Run | Pair]]] = []
        for level in directions.arrange(towers.found):
            first = level.forward if isinstance(level, Pair) else level
            name = self._scope(first.tower.threads[0].steps[0], paired=isinstance(level, Pair))
            for other, levels in stacks:
                below = levels[-1]
                # As stack_bidirectional_rnn makes them: one scope, and each reads the one below.
                if isinstance(level, Pair) and isinstance(below, Pair) and below.merged:
                    reads_below = directions.origin(below.merged) == first.source
                    if other == name and reads_below and below.forward.lengths == first.lengths:
                        levels.append(level)
                        break
            else:
                stacks.append((name, [level]))
        seen = set()
        for name, levels in stacks:
            layers = [self._layer(name, level) for level in levels]
            layer = layers[0] if len(layers) == 1 else described.Stack(tuple(layers))
            if _function(layer) not in seen:  # Training and evaluation often build it twice.
                seen.add(_function(layer))
                name = unused_name(name, self.description.layers)
                self.description.layers[name] = layer
                self.levels[name] = tuple(levels)

    def _layer(self, name: str, level: Run | Pair) -> described.Layer:
        if isinstance(level, Pair):
            cells = [self._cell(name, run.tower.parts) for run in (level.forward, level.backward)]
            if level.merged is None:
                self._note(
                    f"The graph does not join the outputs of {name}; here they are concatenated."
                )
            return described.Bidirectional(cells[0], cells[1], level.merge)
        return described.Recurrent(
            self._cell(name, level.tower.parts), level.reverse, level.keep_order
        )

    def _cell(self, name: str, parts: tuple[Part, ...]) -> described.AnyCell:
        # A dropout between two cells is the same on either; follow the ends of the tower.
        prefers_input = isinstance(parts[0], Dropped) and not isinstance(parts[-1], Dropped)
        cells: list[described.AnyCell] = []
        waiting: list[Dropped] = []
        for part in parts:
            if isinstance(part, Dropped):
                waiting.append(part)
                continue
            if cells and len(waiting) > prefers_input:
                cells[-1] = self._with_dropout(name, cells[-1], "output_rate", [waiting.pop(0)])
            if isinstance(part, Skip):
                cell: described.AnyCell = described.Residual(self._cell(name, part.parts))
            else:
                cell = self._plain_cell(name, part)
            cells.append(self._with_dropout(name, cell, "input_rate", waiting))
            waiting = []
        cells[-1] = self._with_dropout(name, cells[-1], "output_rate", waiting)
        return cells[0] if len(cells) == 1 else described.MultiCell(tuple(cells))

    def _plain_cell(self, name: str, thread: Thread) -> described.AnyCell:
        step = thread.steps[0]
        if step.equations.key not in self._cells:
            self._cells[step.equations.key] = step.equations.cell()
        self.inventory.take(thread.steps)
        for tensor, _ in thread.initial:
            value = self._constants.value(tensor.inputs[0] if tensor.op == "Tile" else tensor)
            if value is not None and value.any():
                self._note(
                    f"{name} starts from a stored state ({tensor.node.name}); pass initial_carry."
                )
        dropped = [thread.dropped] if thread.dropped else []
        return self._with_dropout(name, self._cells[step.equations.key], "state_rate", dropped)

    def _with_dropout(
        self, name: str, cell: described.AnyCell, where: str, dropouts: Iterable[Dropped]
    ) -> described.AnyCell:
        for dropped in dropouts:
            if dropped.rate is None:
                self._note(
                    f"{name} has dropout whose rate is fed at run time, so it is loaded without. "
                    "Inference is the same; add a DropoutWrapper to train with it."
                )
            elif dropped.rate:
                variational = self.patterns.is_variational(dropped)
                fits = isinstance(cell, described.Dropout) and cell.variational == variational
                if not fits or getattr(cell, where):
                    cell = described.Dropout(cell, variational=variational)
                change: dict[str, Any] = {where: dropped.rate}
                cell = replace(cell, **change)
        return cell

    def _note(self, note: str) -> None:
        if note not in self.description.notes:
            self.description.notes.append(note)

    def _bare_cell(self, thread: Thread, problem: str, hints: Hints) -> list[tuple[Step, str]]:
        """Loads a cell without what surrounds it if the user asks; else gives the refusal."""
        step = thread.steps[0]
        name = self._scope(step)
        options = Options(name, hints)
        if not options.cells_only():
            return [(step, f"{problem} {options.cells_only_remedy()}")]
        if step.equations.key not in self._cells:
            name = unused_name(name, self.description.layers)
            self.description.layers[name] = described.Recurrent(self._plain_cell(name, thread))
            self._note(f"{name} is a cell alone. {problem}")
        return []

    def _scope(self, step: Step, *, paired: bool = False) -> str:
        return layer_scope(self.inventory.kernel_name(step), paired=paired)


def _function(part: Any) -> Hashable:
    """Equal for descriptions that compute the same with the same weights."""
    match part:
        case described.Dropout():
            return _function(part.cell)
        case tuple():
            return tuple(map(_function, part))
        case described.Cell() | str() | bool():
            return part
    return type(part), *map(_function, vars(part).values())
