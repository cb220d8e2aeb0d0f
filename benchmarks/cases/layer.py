"""One LSTM or GRU layer under jit: forward and training, dense and ragged."""

import functools
import itertools
from collections.abc import Iterator

import jax
from flax import nnx

import interop
from benchmarks.case import Candidates, Case
from benchmarks.layers import Shape, Work, flax_layer

CPU_SHAPES = [(1, 200, 64, 128), (32, 100, 128, 128), (64, 100, 256, 256), (32, 50, 512, 512)]
ACCELERATOR_SHAPES = [
    (16, 1024, 64, 64),
    (32, 256, 128, 128),
    (64, 256, 256, 256),
    (64, 256, 512, 512),
    (16, 1024, 768, 768),
    (64, 256, 1024, 1024),
]
# OptimizedLSTMCell is the faster of Flax's two LSTMs at most shapes.
KINDS = {"LSTM": nnx.OptimizedLSTMCell, "GRU": nnx.GRUCell}
MODES = {"forward": (False, False), "training": (True, False), "ragged training": (True, True)}


def shapes() -> list[Shape]:
    sizes = CPU_SHAPES if jax.default_backend() == "cpu" else ACCELERATOR_SHAPES
    return list(itertools.starmap(Shape, sizes))


def cases() -> Iterator[Case]:
    for kind, mode, shape in itertools.product(KINDS, MODES, shapes()):
        training, ragged = MODES[mode]
        work = Work.draw(shape, training=training, ragged=ragged)
        build = functools.partial(_candidates, KINDS[kind], shape, work)
        yield Case(f"{kind} {mode} {shape}", build, work.compared, group=f"{kind} {mode}")


def _candidates(kind: type[nnx.Module], shape: Shape, work: Work) -> Candidates:
    theirs = flax_layer(shape, kind)
    ours = interop.from_flax(theirs)
    return {
        "jaxrnn": work.of_module(ours),
        "Flax": work.of_module(theirs),
        **work.of_other_frameworks(ours),
    }
