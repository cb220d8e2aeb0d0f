"""Where a layer's inputs, states and outputs are in its graph, so that the graph can be run."""

from __future__ import annotations

from dataclasses import dataclass

from interop.readers.tensorflow._dataflow import Tensor
from interop.readers.tensorflow._directions import Pair, Run
from interop.readers.tensorflow._threads import Place
from interop.readers.tensorflow._towers import Sequence


@dataclass(frozen=True)
class Ports:
    """
    Attributes:
        widths, initial, final: Of each leaf of the layer's carry, in order. `final` is empty
            where the graph does not have all of it.
        outputs: To be joined along the features; empty where the graph does not have them.
        steps: Of an unrolled graph.
    """

    inputs: Sequence
    lengths: Tensor | None
    widths: list[int]
    initial: list[Place]
    final: list[Place]
    outputs: list[Sequence]
    steps: int | None


def ports_of(levels: tuple[Run | Pair, ...]) -> Ports:
    runs = [run for level in levels for run in _runs(level)]
    threads = [thread for run in runs for thread in run.tower.threads]
    complete = all(thread.final for thread in threads)
    inputs = runs[0].tower.inputs
    return Ports(
        inputs=runs[0].source,
        lengths=runs[0].lengths,
        widths=[width for thread in threads for width in thread.steps[0].equations.state_widths],
        initial=[place for thread in threads for place in thread.initial],
        final=[place for thread in threads for place in thread.final or () if complete],
        outputs=_outputs(levels[-1]),
        steps=len(inputs.tensors) if inputs and inputs.time_axis is None else None,
    )


def _runs(level: Run | Pair) -> list[Run]:
    return [level.forward, level.backward] if isinstance(level, Pair) else [level]


def _outputs(level: Run | Pair) -> list[Sequence]:
    if isinstance(level, Pair) and level.merged:
        return [level.merged]
    if isinstance(level, Run) and not level.keep_order:
        return [level.tower.outputs] if level.tower.outputs else []
    runs = _runs(level)
    return [run.aligned[0] for run in runs] if all(run.aligned for run in runs) else []
