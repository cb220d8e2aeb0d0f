"""Finds what surrounds the cells within one step: stacking, residuals and dropout."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from interop.readers._reachable import reachable
from interop.readers.tensorflow._dataflow import SHAPE_OPS, Node, Tensor, operand_orders
from interop.readers.tensorflow._holds import ARRAY_READS, is_counter, mask_lengths, release
from interop.readers.tensorflow._patterns import Dropped, Patterns
from interop.readers.tensorflow._steps import FUSED_OPS, Step
from interop.readers.tensorflow._threads import Thread, Threads, with_holds

_ARRAY_WRITES = (
    "TensorArrayWrite",
    "TensorArrayWriteV2",
    "TensorArrayWriteV3",
    "TensorListSetItem",
)
_ARRAY_STACKS = ("TensorArrayGather", "TensorArrayPack", "TensorListStack")
_TAKING_A_STEP = (
    "Unpack",
    "Split",
    "SplitV",
    "Squeeze",
    "Reshape",
    "StridedSlice",
    "Slice",
    "Const",
)
_MAX_RESIDUALS = 256  # Around the cells of one tower.
_COMPUTED_INPUT = "Its input is computed within the step ({}), as in a decoder."
_CHANGED_OUTPUT = "Its output goes through more operations within the step ({})."


class Sequence(NamedTuple):
    """One tensor with a `time_axis`, or without one, a tensor for each step."""

    tensors: tuple[Tensor, ...]
    time_axis: int | None = None


class Skip(NamedTuple):
    """Parts whose input is added to their output."""

    parts: tuple[Part, ...]


Part = Thread | Dropped | Skip


@dataclass(eq=False)
class Tower:
    """Cells that advance together. Sequences are in the order in which the steps are run."""

    parts: tuple[Part, ...]
    inputs: Sequence | None
    outputs: Sequence | None

    @property
    def threads(self) -> list[Thread]:
        return list(_threads_in(self.parts))


class Towers:
    """
    Attributes:
        found: In the order of the graph's dependencies.
        wrapped: Standard cells within something else, and what that does.
    """

    def __init__(self, patterns: Patterns, threads: Threads) -> None:
        self._patterns, self._flow, self._threads = patterns, patterns.flow, threads
        self._steps = {
            (step.output, _clock(thread, at)): (thread, step)
            for thread in threads.found
            for at, step in enumerate(thread.steps)
        }
        self._skips: dict[tuple[Tensor, Hashable], tuple[Skip, Tensor] | None] = {}
        self._writes: dict[str, list[Node]] = defaultdict(list)
        for node in self._flow.nodes:
            for loop in node.loops if node.op in _ARRAY_WRITES else ():
                self._writes[loop].append(node)
        self.found: list[Tower] = []
        self.wrapped: list[tuple[Thread, str]] = []
        covered: set[Thread] = set()
        for thread in reversed(threads.found):
            if thread not in covered:
                tower, problem = self._tower(thread)
                covered.update(tower.threads)
                if problem:
                    self.wrapped[:0] = [(inner, problem) for inner in tower.threads]
                else:
                    self.found.insert(0, tower)

    def _tower(self, top: Thread) -> tuple[Tower, str | None]:
        step = top.steps[0]
        if step.anchor.op not in FUSED_OPS:
            return self._in_loop(top) if top.loop else self._unrolled(top)
        masked = [
            product
            for product in self._flow.consumers(step.output, "Mul")
            if top.lengths is not None and top.lengths in map(mask_lengths, product.inputs)
        ]
        outputs = Sequence((masked[0] if masked else step.output,), 0)
        return Tower((top,), Sequence((step.input,), 0), outputs), None

    def _in_loop(self, top: Thread) -> tuple[Tower, str | None]:
        step, clock = top.steps[0], _clock(top, 0)
        tops = self._tops(step, clock)
        later = self._flow.descendants([step.anchor])
        writes = [node for node in self._writes[str(top.loop)] if node.inputs[2].node in later]
        written = {release(self._patterns, node.inputs[2]).value: node for node in writes}
        best = next((tensor for tensor in tops if tensor in written), None)
        parts, x = self._parse(best or tops[0], clock)
        inputs = self._read_from(x)
        tower = Tower(parts, inputs, best and self._written_to(written[best]))
        if writes and best is None:
            return tower, _CHANGED_OUTPUT.format(next(iter(written)).node.name)
        if inputs is None:
            return tower, _COMPUTED_INPUT.format(x.node.name)
        if any(thread.lengths and thread.lengths.node.loop == top.loop for thread in tower.threads):
            return tower, "A flag that the loop computes decides which steps it skips."
        return tower, None

    def _read_from(self, x: Tensor) -> Sequence | None:
        if x.op not in ARRAY_READS or not is_counter(self._patterns, x.inputs[1]):
            return None
        filled = x.inputs[0 if x.op == "TensorListGetItem" else 2]
        if filled.op in ("TensorListFromTensor", "TensorArrayUnpack"):
            return Sequence((filled.inputs[filled.op == "TensorArrayUnpack"],), 0)
        if filled.op.startswith("TensorArrayScatter") and self._in_order(filled.inputs[1]):
            return Sequence((filled.inputs[2],), 0)
        return None

    def _in_order(self, indices: Tensor) -> bool:
        constants = self._patterns.constants
        if indices.op == "Range":
            return constants.equals(indices.inputs[0], 0) and constants.equals(indices.inputs[2], 1)
        values = constants.integers(indices)
        return values is not None and values == list(range(len(values)))

    def _written_to(self, write: Node) -> Sequence | None:
        array = write.inputs[0 if write.op == "TensorListSetItem" else 3]
        if not is_counter(self._patterns, write.inputs[1]):
            return None
        readers = (
            r for end in self._flow.consumers(array, "Exit") for r in self._flow.consumers(end)
        )
        return next((Sequence((r,), 0) for r in readers if r.op.startswith(_ARRAY_STACKS)), None)

    def _unrolled(self, top: Thread) -> tuple[Tower, str | None]:
        clocks = [_clock(top, at) for at in range(len(top.steps))]
        timed = list(zip(top.steps, clocks, strict=True))
        if len({_shape(self._parse(step.output, clock)[0]) for step, clock in timed}) > 1:
            # Some steps take another cell's output and some do not, so that cell is no part of it.
            tops = [step.output for step in top.steps]
            parsed = [((top,), self._patterns.undropped(step.input)) for step in top.steps]
            parts: tuple[Part, ...] = (top,)
            complete = True
        else:
            tops = [self._tops(step, clock)[0] for step, clock in timed]
            parsed = [self._parse(*pair) for pair in zip(tops, clocks, strict=True)]  # type: ignore[misc]
            parts = parsed[-1][0]  # Freezing may have pruned the wrappers of the other steps.
            complete = len({_shape(found) for found, _ in parsed}) == 1
        inputs = Sequence(tuple(x for _, x in parsed))
        outputs = tops
        if top.lengths is not None:
            outputs = [with_holds(self._patterns, tensor, self._is_zero) for tensor in tops]
            complete &= not set(outputs) & set(tops)
        tower = Tower(parts, inputs, Sequence(tuple(outputs)) if complete else None)
        return tower, self._unrolled_problem(tower, tops[-1])

    def _unrolled_problem(self, tower: Tower, last_output: Tensor) -> str | None:
        threads = tower.threads
        later = self._flow.descendants(thread.steps[0].anchor for thread in threads)
        x = self._patterns.undropped(threads[0].steps[-1].input)
        # No loop bounds the step here, so the name scope of the call that unrolled it has to.
        scope = _step_scope(threads[-1].steps[-1].anchor.name)
        inside = (
            scope is not None
            and x.node.name.startswith(scope)
            and not x.node.op.startswith("Placeholder")
        )
        if x.node in later or (inside and x.op not in _TAKING_A_STEP):
            return _COMPUTED_INPUT.format(x.node.name)
        scaled = {operand for item in self._patterns.dropouts for operand in item.inputs}
        for reader in self._flow.consumers(last_output) if scope else ():
            understood = (
                reader.op in (*SHAPE_OPS, "Pack")
                or reader in scaled
                or release(self._patterns, reader).held
                or self._threads.width(reader)
                or reader.op == "Cond"
            )
            if not understood and reader.node.name.startswith(str(scope)):
                return _CHANGED_OUTPUT.format(reader.node.name)
        return None

    def _is_zero(self, tensor: Tensor) -> bool:
        value = self._patterns.constants.value(tensor.inputs[1] if tensor.op == "Fill" else tensor)
        return tensor.op == "ZerosLike" or (value is not None and not value.any())

    def _tops(self, step: Step, clock: Hashable) -> list[Tensor]:
        """The step's output with any wrappers after it, the most wrapped first."""

        def onward(tensor: Tensor) -> Iterator[Tensor]:
            near = self._flow.consumers(tensor)
            yield from (
                item for item in near if item.op == "Add" and self._parse(item, clock)[1] != item
            )
            for item in near + [far for each in near for far in self._flow.consumers(each)]:
                if (
                    item in self._patterns.dropouts
                    and self._patterns.dropouts[item].source == tensor
                ):
                    yield item

        def size(tensor: Tensor) -> tuple[object, ...]:
            parts = self._parse(tensor, clock)[0]
            # Of equals the last, because a wrapper drops the state before it drops the output.
            return _count_skips(parts), len(parts), tensor.node.position

        return sorted(reachable([step.output], onward), key=size, reverse=True)

    def _parse(
        self, tensor: Tensor, clock: Hashable, stop: Tensor | None = None, depth: int = 0
    ) -> tuple[tuple[Part, ...], Tensor]:
        """The parts that lead up to `tensor`, from `stop` at the earliest, and their input."""
        parts: list[Part] = []
        while tensor != stop:
            if (tensor, clock) in self._steps:
                thread, step = self._steps[tensor, clock]
                parts.append(thread)
                tensor = step.input
            elif tensor in self._patterns.dropouts:
                parts.append(dropped := self._patterns.dropouts[tensor])
                tensor = dropped.source
            elif depth < _MAX_RESIDUALS and (skip := self._skip(tensor, clock, depth)):
                parts.append(skip[0])
                tensor = skip[1]
            else:
                break
        return tuple(parts[::-1]), tensor

    def _skip(self, tensor: Tensor, clock: Hashable, depth: int) -> tuple[Skip, Tensor] | None:
        if (tensor, clock) not in self._skips:
            self._skips[tensor, clock] = None
            for skipped, output in operand_orders(tensor, "Add"):
                inner, start = self._parse(output, clock, skipped, depth + 1)
                if start == skipped and any(_threads_in(inner)):
                    self._skips[tensor, clock] = Skip(inner), skipped
                    break
        return self._skips[tensor, clock]


def _clock(thread: Thread, at: int) -> Hashable:
    """Equal for the steps of two threads that could be the same step of one tower."""
    if thread.steps[0].anchor.op in FUSED_OPS:
        return thread
    return thread.loop or (len(thread.steps), at, thread.lengths)


def _threads_in(parts: tuple[Part, ...]) -> Iterator[Thread]:
    for part in parts:
        if isinstance(part, Skip):
            yield from _threads_in(part.parts)
        elif isinstance(part, Thread):
            yield part


def _shape(parts: tuple[Part, ...]) -> Hashable:
    """The function that `parts` compute at inference."""
    kept = (part for part in parts if not isinstance(part, Dropped))
    return tuple(_shape(part.parts) if isinstance(part, Skip) else part for part in kept)


def _count_skips(parts: tuple[Part, ...]) -> int:
    return sum(1 + _count_skips(part.parts) for part in parts if isinstance(part, Skip))


def _step_scope(name: str) -> str | None:
    """The innermost scope that `static_rnn` opens, or else the outermost of a cell."""
    match = re.match(r"(?i)(.*/)?(rnn|fw|bw)(_\d+)?/", name) or re.match(
        r"(?i).*?cell(_\d+)?/", name
    )
    return match[0] if match else None
