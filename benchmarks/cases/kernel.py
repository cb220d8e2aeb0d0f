"""The fused kernel beside the scan engine and cuDNN. It has no cases without a Hopper GPU."""

import itertools
from collections.abc import Iterator

from flax import nnx

import interop
import jaxrnn
from benchmarks.case import Candidates, Case
from benchmarks.cases.layer import ACCELERATOR_SHAPES, KINDS, MODES
from benchmarks.layers import Shape, Work, flax_layer
from jaxrnn.engines.fused._support import HOPPER, gpu_generation

# One row, a large batch, a short sequence, and widths that need padding.
MORE_SHAPES = [(1, 256, 256, 256), (256, 256, 256, 256), (48, 20, 100, 200), (20, 150, 300, 300)]
STACK_SHAPES = [(64, 256, 256, 256), (24, 100, 80, 320)]


def cases() -> Iterator[Case]:
    if gpu_generation() != HOPPER:
        return
    shapes = itertools.starmap(Shape, ACCELERATOR_SHAPES + MORE_SHAPES)
    for kind, mode, shape in itertools.product(KINDS, MODES, shapes):
        yield _single(kind, mode, shape)
    for kind, shape in itertools.product(KINDS, itertools.starmap(Shape, STACK_SHAPES)):
        yield _stack(kind, shape)


def _single(kind: str, mode: str, shape: Shape) -> Case:
    training, ragged = MODES[mode]
    work = Work.draw(shape, training=training, ragged=ragged)

    def candidates() -> Candidates:
        theirs = flax_layer(shape, KINDS[kind])
        flax = {"Flax": work.of_module(theirs)} if mode == "training" else {}
        return _candidates(work, interop.from_flax(theirs)) | flax

    return Case(f"{kind} {mode} {shape}", candidates, work.compared, group=f"{kind} {mode}")


def _stack(kind: str, shape: Shape) -> Case:
    """Three bidirectional layers, trained on ragged rows."""
    work = Work.draw(shape, training=True, ragged=True, width=2 * shape.hidden)

    def layer(depth: int, direction: int) -> nnx.Module:
        own = shape._replace(inputs=2 * shape.hidden) if depth else shape
        return interop.from_flax(flax_layer(own, KINDS[kind], seed=2 * depth + direction))

    def candidates() -> Candidates:
        layers = (jaxrnn.Bidirectional(layer(depth, 0), layer(depth, 1)) for depth in range(3))
        return _candidates(work, jaxrnn.StackedRNN(layers))

    return Case(f"{kind} stack {shape}", candidates, work.compared, group=f"{kind} stack")


def _candidates(work: Work, layer: nnx.Module) -> Candidates:
    engines = {name: work.of_module(layer, engine=name) for name in ("fused", "scan")}
    return engines | work.of_other_frameworks(layer)
