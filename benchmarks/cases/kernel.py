"""The fused kernel beside the scan engine and cuDNN. It has no cases without a Hopper GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator

from flax import nnx

import interop
import jaxrnn
from benchmarks.case import Candidates, Case
from benchmarks.cases.layer import ACCELERATOR_SHAPES, KINDS, MODES
from benchmarks.layers import Shape, Work, flax_layer
from jaxrnn.engines.fused._plan import MOST_UNITS
from jaxrnn.engines.fused._support import HOPPER, gpu_generation

# One row, a large batch, a short sequence, and widths that need padding.
MORE_SHAPES = [(1, 256, 256, 256), (256, 256, 256, 256), (48, 20, 100, 200), (20, 150, 300, 300)]
STACK_SHAPES = [(64, 256, 256, 256), (24, 100, 80, 320)]


def cases() -> Iterator[Case]:
    if gpu_generation() != HOPPER:
        return
    sizes = [size for size in ACCELERATOR_SHAPES if size[-1] <= MOST_UNITS] + MORE_SHAPES
    for kind, mode, shape in itertools.product(KINDS, MODES, itertools.starmap(Shape, sizes)):
        training, ragged = MODES[mode]
        work = Work.draw(shape, training=training, ragged=ragged)
        yield _case(f"{kind} {mode}", shape, work, functools.partial(_single, KINDS[kind]))
    for kind, shape in itertools.product(KINDS, itertools.starmap(Shape, STACK_SHAPES)):
        work = Work.draw(shape, training=True, ragged=True, width=2 * shape.hidden)
        yield _case(f"{kind} stack, ragged", shape, work, functools.partial(_stack, KINDS[kind]))


def _case(group: str, shape: Shape, work: Work, build: Callable[[Shape], nnx.Module]) -> Case:
    def candidates() -> Candidates:
        layer = build(shape)
        engines = {name: work.of_module(layer, engine=name) for name in ("fused", "scan")}
        return engines | work.of_other_frameworks(layer)

    return Case(f"{group} {shape}", candidates, work.compared, group=group)


def _single(kind: type, shape: Shape, seed: int = 0) -> nnx.Module:
    return interop.from_flax(flax_layer(shape, kind, seed))


def _stack(kind: type, shape: Shape) -> nnx.Module:
    """Three bidirectional layers."""
    shapes = shape, *[shape._replace(inputs=2 * shape.hidden)] * 2
    return jaxrnn.StackedRNN(
        jaxrnn.Bidirectional(_single(kind, own, 2 * depth), _single(kind, own, 2 * depth + 1))
        for depth, own in enumerate(shapes)
    )
