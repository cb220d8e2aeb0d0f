"""Follows a cell's state from each step to the next, which proves that it is the cell's state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from interop.readers._reachable import reachable
from interop.readers.tensorflow._dataflow import Node, Tensor
from interop.readers.tensorflow._holds import release, uncast
from interop.readers.tensorflow._patterns import Dropped, Patterns
from interop.readers.tensorflow._steps import FUSED_OPS, Step

ALTERED_STATE = (
    "Its state is changed between steps (as by zoneout, a reset or a normalisation), "
    "which jaxrnn's cells do not do."
)
UNKNOWN_FEEDBACK = (
    "The graph applies it only once and its variables do not have TensorFlow's own names, so "
    "nothing shows what is fed back. Export a graph that runs it over a sequence."
)
_MIXING_OPS = ("Add", "Sub", "Mul", "Select")


class Place(NamedTuple):
    """The columns of `tensor` from `start` on. Flat states keep several leaves in one tensor."""

    tensor: Tensor
    start: int = 0


@dataclass
class _Trace:
    """Where a leaf of a state comes from, and what it met on the way."""

    place: Place
    held: list[Place] = field(default_factory=list)
    lengths: Tensor | None = None
    dropped: Dropped | None = None


@dataclass(eq=False)
class Thread:
    """One cell run over time: one step in a loop, or every step of an unrolled graph.

    Attributes:
        initial, final: Each leaf of the state outside the loop; `final` may have been pruned.
        lengths: Where each row ends; or a `LoopVar`, the flag that says that it has.
        dropped: The dropout of the state.
    """

    steps: list[Step]
    loop: str | None
    initial: list[Place]
    final: list[Place] | None
    lengths: Tensor | None = None
    dropped: Dropped | None = None


class Threads:
    """
    Attributes:
        found: In the order of the graph's dependencies.
        refused: Steps that have a cell's equations but not its recurrence, and why.
    """

    def __init__(
        self, patterns: Patterns, steps: list[Step], is_standard: Callable[[Step], bool]
    ) -> None:
        self._patterns = patterns
        self._widths: dict[Tensor, int] = {}
        for step in steps:
            self._widths.update(zip(step.after, step.equations.state_widths, strict=True))
        self.refused: list[tuple[Step, str]] = []
        found = [thread for step in steps if (thread := self._in_loop(step) or self._fused(step))]
        found = list({thread.steps[0].anchor: thread for thread in reversed(found)}.values())
        unrolled = self._unrolled(_others(steps, found))
        # Keras calls a cell once before its loop to learn the shapes. The loop is what counts.
        looped = {step.equations.key for step in steps if step.anchor.loops}
        probes = {s.anchor for s in steps if s.equations.key in looped and not s.anchor.loops}
        lone = [step for step in _others(steps, found + unrolled) if step.anchor not in probes]
        unrolled += self._lone(lone, is_standard)
        order = {node: at for at, node in enumerate(patterns.flow.nodes)}
        found += self._unbroken(unrolled)
        self.found = sorted(found, key=lambda thread: order[thread.steps[-1].anchor])

    def _in_loop(self, step: Step) -> Thread | None:
        starts = self._trace_state(step, step.before)
        variables = [start.place.tensor.node for start in starts]
        loops = {variable.loop for variable in variables}
        followers = [variable.next for variable in variables if variable.next is not None]
        if len(followers) < len(variables) or len(loops) > 1:
            return None
        ends = [
            self._trace(Place(tensor, start.place.start), width)
            for tensor, start, width in zip(
                followers, starts, step.equations.state_widths, strict=True
            )
        ]
        if not self._continues(step, ends):
            return None
        initial, final = [], []
        for place in (start.place for start in starts):
            initial.append(place._replace(tensor=place.tensor.inputs[0]))
            exits = self._patterns.flow.consumers(place.tensor, "Exit")
            final += [place._replace(tensor=tensor) for tensor in exits[:1]]
        whole = len(final) == len(initial)
        return Thread([step], loops.pop(), initial, final if whole else None, *_met(ends + starts))

    def _fused(self, step: Step) -> Thread | None:
        if step.anchor.op not in FUSED_OPS:
            return None
        longest = uncast(step.anchor.inputs[0])
        lengths = uncast(longest.inputs[0]) if longest.op == "Max" else None
        return Thread([step], None, [Place(leaf) for leaf in step.before], None, lengths)

    def _unrolled(self, steps: list[Step]) -> list[Thread]:
        by_output = {(step.equations.key, step.output): step for step in steps}
        earlier: dict[Step, tuple[Step, list[_Trace]]] = {}
        for step in steps:
            traces = self._trace_state(step, step.before)
            previous = by_output.get((step.equations.key, traces[-1].place.tensor))
            if previous is not None and self._continues(previous, traces):
                earlier[step] = previous, traces
        followed = {previous for previous, _ in earlier.values()}
        threads = []
        for last in (step for step in earlier if step not in followed):
            chain = [last]
            while chain[-1] in earlier:
                chain.append(earlier[chain[-1]][0])
            threads.append(self._chain(chain[::-1], *_met(earlier[last][1])))
        return threads

    def _chain(
        self, steps: list[Step], lengths: Tensor | None = None, dropped: Dropped | None = None
    ) -> Thread:
        first, last = steps[0], steps[-1]
        widths = first.equations.state_widths
        # Only through slices: what else lies before the first step is not this thread's.
        initial = [
            self._unslice(Place(leaf), n) for leaf, n in zip(first.before, widths, strict=True)
        ]
        final: list[Place] | None = [Place(leaf) for leaf in last.after]
        if lengths is not None:
            leaves = zip(last.after, last.before, strict=True)
            held = [with_holds(self._patterns, new, old.__eq__) for new, old in leaves]
            final = [Place(leaf) for leaf in held] if not set(held) & set(last.after) else None
        return Thread(steps, None, initial, final, lengths, dropped)

    def _lone(self, steps: list[Step], is_standard: Callable[[Step], bool]) -> list[Thread]:
        """Steps that nothing follows, as in a graph whose caller feeds the state back."""
        readings: dict[Node, list[Step]] = defaultdict(list)
        for step in steps:
            readings[step.anchor].append(step)
        threads = []
        for group in readings.values():
            standard = [step for step in group if is_standard(step)]
            step = standard[-1] if standard else group[0]  # The last has the projection's clip.
            if not standard and step.equations.kind == "simple":
                continue  # Any dense layer with two inputs looks like this.
            if step.anchor.loops or self._mixes_states(step):
                self.refused.append((step, ALTERED_STATE))
            elif not standard:
                self.refused.append((step, UNKNOWN_FEEDBACK))
            else:
                threads.append(self._chain([step]))
        return threads

    def _mixes_states(self, step: Step) -> bool:
        """Whether old and new values of a leaf meet again soon after the step."""
        flow = self._patterns.flow

        def near(tensor: Tensor) -> set[Tensor]:
            first = flow.consumers(tensor, *_MIXING_OPS)
            both = first + [far for item in first for far in flow.consumers(item, *_MIXING_OPS)]
            return {item for item in both if not item.node.in_gradient}

        meetings = (near(old) & near(new) for old, new in zip(step.before, step.after, strict=True))
        return any(not release(self._patterns, item).held for items in meetings for item in items)

    def _unbroken(self, threads: list[Thread]) -> list[Thread]:
        """Refuses a cell that starts again from something computed from its own earlier state."""
        groups: dict[Hashable, list[Thread]] = defaultdict(list)
        for thread in threads:
            groups[thread.steps[0].equations.key].append(thread)
        strays = [step for step, _ in self.refused if not step.anchor.loops]
        kept = []
        for group in groups.values():
            weights = group[0].steps[0].weights[0]
            heads = [thread.steps[0] for thread in group]
            heads += [step for step in strays if step.weights[0] == weights]
            later = (
                self._patterns.flow.descendants(step.anchor for step in heads)
                if heads[1:]
                else set()
            )
            if any(leaf.node in later for step in heads for leaf in step.before):
                self.refused += [(step, ALTERED_STATE) for step in heads]
            else:
                kept += group
        return kept

    def _continues(self, step: Step, traces: list[_Trace]) -> bool:
        """Whether `traces` lead to the new state of `step`, or in ended rows to its old one."""
        widths = step.equations.state_widths
        for trace, old, new, width in zip(traces, step.before, step.after, widths, strict=True):
            olds = {
                self._unslice(Place(leaf), width) for leaf in (old, self._patterns.undropped(old))
            }
            if trace.place != Place(new) or any(
                self._unslice(held, None) not in olds for held in trace.held
            ):
                return False
        return True

    def _trace_state(self, step: Step, leaves: Iterable[Tensor]) -> list[_Trace]:
        widths = step.equations.state_widths
        return [self._trace(Place(leaf), width) for leaf, width in zip(leaves, widths, strict=True)]

    def _trace(self, place: Place, width: int) -> _Trace:
        trace = _Trace(self._unslice(place, width))
        while True:
            tensor, start = trace.place
            released = release(self._patterns, tensor)
            if released.value != tensor:
                trace.held += [Place(held, start) for held in released.held]
                trace.lengths = trace.lengths or released.lengths
                trace.place = Place(released.value, start)
            elif tensor in self._patterns.dropouts:
                trace.dropped = self._patterns.dropouts[tensor]
                trace.place = Place(trace.dropped.source, start)
            elif piece := self._piece(trace.place):
                trace.place = piece
            else:
                return trace

    def _unslice(self, place: Place, width: int | None) -> Place:
        """The same columns in the tensor that they were cut from. `width` is `place.tensor`'s."""
        tensor, start = place
        while (source := self._patterns.sliced(tensor)) is not None:
            if tensor.op == "Split" and width is not None:
                width *= tensor.node.attribute("num_split")
            elif tensor.op == "Split" or (tensor.op == "SplitV" and not self._fixed_sizes(tensor)):
                break
            else:
                width = None
            taken = self._patterns.columns(tensor, width or 0)
            if taken is None or (taken.start or 0) < 0:
                break
            tensor, start = source, start + (taken.start or 0)
        return Place(tensor, start)

    def _fixed_sizes(self, split: Tensor) -> bool:
        sizes = self._patterns.constants.integers(split.inputs[1])
        return sizes is not None and -1 not in sizes[: split.port]

    def _piece(self, place: Place) -> Place | None:
        start = place.start
        for piece in self._patterns.concatenated(place.tensor):
            if (width := self.width(piece)) is None:
                return None
            if start < width:
                return Place(piece, start)
            start -= width
        return None

    def width(self, tensor: Tensor) -> int | None:
        """Of a leaf of some step's new state, or of a concatenation of such leaves."""
        tensor = self._patterns.undropped(tensor)
        if tensor not in self._widths and (pieces := self._patterns.concatenated(tensor)):
            widths = [width for piece in pieces if (width := self.width(piece)) is not None]
            if len(widths) == len(pieces):
                self._widths[tensor] = sum(widths)
        return self._widths.get(tensor)


def with_holds(patterns: Patterns, tensor: Tensor, is_held: Callable[[Tensor], bool]) -> Tensor:
    """The last tensor that is `tensor` in live rows and something that `is_held` in ended ones."""

    def onward(item: Tensor) -> list[Tensor]:
        readers = patterns.flow.consumers(item)
        return [
            reader
            for reader in readers
            if patterns.undropped((released := release(patterns, reader)).value)
            == patterns.undropped(tensor)
            and all(map(is_held, released.held))
        ]

    ends = [item for item in reachable([tensor], onward) if release(patterns, item).held]
    outermost = [item for item in ends if not any(release(patterns, o).held for o in onward(item))]
    return min(outermost, key=lambda item: item.node.position, default=tensor)


def _others(steps: list[Step], threads: list[Thread]) -> list[Step]:
    taken = {step.anchor for thread in threads for step in thread.steps}
    return [step for step in steps if step.anchor not in taken]


def _met(traces: list[_Trace]) -> tuple[Tensor | None, Dropped | None]:
    bounds = [trace.lengths for trace in traces if trace.lengths]
    lengths = min(bounds, key=lambda bound: bound.op != "LoopVar", default=None)  # A flag first.
    return lengths, next((trace.dropped for trace in traces if trace.dropped), None)
