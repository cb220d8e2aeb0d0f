"""Follows sequences into and out of towers, which shows their directions and how they pair up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from interop._description import Merge
from interop.readers._reachable import reachable
from interop.readers.tensorflow._dataflow import Node, Tensor
from interop.readers.tensorflow._holds import uncast
from interop.readers.tensorflow._patterns import Patterns
from interop.readers.tensorflow._towers import Sequence, Tower


@dataclass(eq=False)
class Run:
    """A tower with its direction.

    Attributes:
        source: The input before any reversal, in the form in which the graph first has it.
        aligned: Each form in which the graph has the outputs in the order of `source`.
        keep_order: The graph itself reverses the outputs back.
    """

    tower: Tower
    source: Sequence
    reverse: bool
    aligned: list[Sequence] = field(default_factory=list)
    keep_order: bool = False

    @property
    def lengths(self) -> Tensor | None:
        return self.tower.threads[-1].lengths


@dataclass(eq=False)
class Pair:
    """Two runs over one sequence. `merged` is None where the graph does not join their outputs."""

    forward: Run
    backward: Run
    merge: Merge = "concat"
    merged: Sequence | None = None


class Directions:
    def __init__(self, patterns: Patterns) -> None:
        self._patterns, self._flow = patterns, patterns.flow
        self._realignments: set[Node] = set()

    def arrange(self, towers: list[Tower]) -> list[Run | Pair]:
        """The layers, in the order of the file."""
        runs: list[Run] = []
        for tower in sorted(towers, key=lambda tower: tower.threads[0].steps[0].anchor.position):
            runs.append(self._run(tower, runs))
        layers: dict[Run, Run | Pair] = {run: run for run in runs}
        for backward in (run for run in runs if run.reverse):
            if backward.tower.outputs is not None and not backward.aligned:
                continue  # Its outputs stay in reversed time, so it is a layer of its own.
            pairs = [
                self._pair(run, backward)
                for run in runs
                if layers.get(run) is run
                and not run.reverse
                and (run.source, run.lengths) == (backward.source, backward.lengths)
            ]
            earlier = [pair for pair in pairs if runs.index(pair.forward) < runs.index(backward)]
            loose = [pair for pair in earlier[::-1] if not self._joined_otherwise(pair)]
            if pair := next(iter([pair for pair in pairs if pair.merged] or loose), None):
                layers[pair.forward] = pair
                del layers[backward]
        return list(layers.values())

    def origin(self, sequence: Sequence) -> Sequence:
        """`sequence` as it was before any transposing, stacking and unstacking."""
        while earlier := self._before(sequence):
            sequence = earlier
        return sequence

    def _run(self, tower: Tower, earlier: list[Run]) -> Run:
        assert tower.inputs is not None
        run = Run(tower, self.origin(tower.inputs), reverse=False)
        tensors = run.source.tensors
        if tensors[0].node not in self._realignments and self._reverses(run.source, run.lengths):
            run.source = self.origin(run.source._replace(tensors=(tensors[0].inputs[0],)))
            run.reverse = True
        elif run.source.time_axis is None and run.lengths is None:
            self._reverse_list(run, earlier)
        if tower.outputs is None:
            return run
        forms = self._forms(tower.outputs)
        if not run.reverse:
            run.aligned = forms
            return run
        for form in forms:
            for reader in self._flow.consumers(form.tensors[0]):
                if self._reverses(back := form._replace(tensors=(reader,)), run.lengths):
                    self._realignments.add(reader.node)
                    run.aligned += self._forms(back)
                    run.keep_order = True
        if not run.aligned and tower.outputs.time_axis is None and run.lengths is None:
            run.aligned = self._forms(Sequence(tower.outputs.tensors[::-1]))
        return run

    def _reverse_list(self, run: Run, earlier: list[Run]) -> None:
        """Python reverses a list of steps without leaving an operation in the graph."""
        steps = run.source.tensors
        turned = self.origin(Sequence(steps[::-1]))
        if turned.time_axis is not None and len(steps) > 1:
            run.source, run.reverse = turned, True
            return
        named = "/bw/" in run.tower.threads[0].steps[0].anchor.name
        for other in earlier:
            assert other.tower.inputs is not None
            forward = other.tower.inputs.tensors
            # Freezing prunes the backward steps that the last output does not need.
            whole = len(steps) == len(forward) > 1 and steps != forward
            if not other.reverse and steps == forward[::-1][: len(steps)] and (whole or named):
                run.source, run.reverse = other.source, True
                if len(steps) < len(forward):
                    run.tower.outputs = None
                    for thread in run.tower.threads:
                        thread.final = None
                return

    def _reverses(self, sequence: Sequence, lengths: Tensor | None) -> bool:
        """Whether `sequence` is another one with each row's valid steps in reverse."""
        tensor, axis = sequence.tensors[0], sequence.time_axis
        if axis is None:
            return False
        if tensor.op == "ReverseSequence":
            axes = tensor.node.attribute("seq_dim"), tensor.node.attribute("batch_dim", 0)
            return axes == (axis, 1 - axis) and uncast(tensor.inputs[1]) == lengths
        if tensor.op in ("Reverse", "ReverseV2") and lengths is None:
            # The first version takes a flag for each axis.
            wanted = [axis] if tensor.op == "ReverseV2" else [at == axis for at in range(3)]
            return self._patterns.constants.integers(tensor.inputs[1]) == wanted
        return False

    def _before(self, sequence: Sequence) -> Sequence | None:
        tensor, axis = sequence.tensors[0], sequence.time_axis
        node = tensor.node
        if axis is None:
            whole = sequence.tensors == _all_outputs(node) and node.attribute("axis", 0) in (0, 1)
            return Sequence((node.inputs[0],), node.attribute("axis", 0)) if whole else None
        if node.op == "Transpose" and self._swaps_batch_and_time(node.inputs[1]):
            return Sequence((node.inputs[0],), 1 - axis)
        if node.op == "Pack" and node.attribute("axis", 0) == axis:
            return Sequence(tuple(node.inputs))
        return None

    def _swaps_batch_and_time(self, order: Tensor) -> bool:
        if pieces := self._patterns.concatenated(order, axes=([0],)):  # [1, 0] + range(2, rank)
            rest = len(pieces) == 2 and pieces[1].op == "Range"
            if rest and self._patterns.constants.integers(pieces[0]) == [1, 0]:
                return self._patterns.constants.equals(pieces[1].inputs[2], 1)
        return self._patterns.constants.integers(order) == [1, 0, 2]

    def _forms(self, sequence: Sequence) -> list[Sequence]:
        """`sequence`, and then all that the graph makes of it without changing its values."""

        def onward(form: Sequence) -> Iterator[Sequence]:
            for reader in self._flow.consumers(form.tensors[0], "Transpose", "Pack", "Unpack"):
                options = [Sequence((reader,), 0), Sequence((reader,), 1)]
                options = (
                    [Sequence(_all_outputs(reader.node))] if reader.op == "Unpack" else options
                )
                yield from (option for option in options if self._before(option) == form)

        others = reachable([sequence], onward) - {sequence}
        return [sequence, *sorted(others, key=lambda form: form.tensors[0].node.position)]

    def _pair(self, forward: Run, backward: Run) -> Pair:
        pairs = [
            Pair(forward, backward, merge, merged)
            for merge, merged, in_order in self._joins(forward, backward)
            if in_order
        ]
        return min(pairs, key=lambda pair: pair.merge != "concat", default=Pair(forward, backward))

    def _joined_otherwise(self, pair: Pair) -> bool:
        return any(self._joins(pair.forward, pair.backward))

    def _joins(self, forward: Run, backward: Run) -> Iterator[tuple[Merge, Sequence, bool]]:
        """How the graph joins the two outputs, the result, and whether forward comes first."""
        for a in forward.aligned:
            for b in backward.aligned:
                if (a.time_axis, len(a.tensors)) != (b.time_axis, len(b.tensors)):
                    continue
                axes = ([-1], [1 if a.time_axis is None else 2])
                steps = [self._join(*pair, axes) for pair in zip(a.tensors, b.tensors, strict=True)]
                joined = [step for step in steps if step is not None]
                if len(joined) == len(steps):
                    merge, _, in_order = joined[-1]
                    yield merge, a._replace(tensors=tuple(step[1] for step in joined)), in_order

    def _join(
        self, a: Tensor, b: Tensor, axes: tuple[list[int], ...]
    ) -> tuple[Merge, Tensor, bool] | None:
        readers = [reader for reader in self._flow.consumers(a) if b in reader.inputs]
        for reader in readers:
            if (pieces := self._patterns.concatenated(reader, axes)) in ([a, b], [b, a]):
                return "concat", reader, pieces == [a, b]
        for reader in readers:
            if reader.op == "Mul":
                return "mul", reader, True
            if reader.op == "Add":
                divisions = self._flow.consumers(reader, "RealDiv")
                halves = [t for t in divisions if self._patterns.constants.equals(t.inputs[1], 2)]
                return ("average", halves[0], True) if halves else ("sum", reader, True)
        return None


def _all_outputs(node: Node) -> tuple[Tensor, ...]:
    count = node.attribute("num", 0) if node.op == "Unpack" else 0
    return tuple(Tensor(node, port) for port in range(min(count, 1 << 20)))
