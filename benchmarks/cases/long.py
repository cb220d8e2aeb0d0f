"""Training on long sequences, with and without remat."""

import functools
from collections.abc import Iterator

import interop
from benchmarks.case import Candidates, Case
from benchmarks.layers import Shape, Work, flax_layer


def cases() -> Iterator[Case]:
    for steps in (1_000, 10_000):
        shape = Shape(16, steps, 64, 64)
        work = Work.draw(shape, training=True)
        yield Case(
            f"LSTM, remat {shape}", functools.partial(_candidates, shape, work), work.compared
        )


def _candidates(shape: Shape, work: Work) -> Candidates:
    theirs = flax_layer(shape)
    ours = interop.from_flax(theirs)
    return {
        "jaxrnn": work.of_module(ours, remat=True),
        "no remat": work.of_module(ours),
        "Flax": work.of_module(theirs),
    }
