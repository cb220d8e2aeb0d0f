"""The ways to call a model other than a jitted sequence: un-jitted, and one step at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

import interop
from benchmarks.case import Candidate, Candidates, Case, compiled
from benchmarks.layers import Shape, Work, flax_layer

SHAPES = [Shape(1, 30, 24, 24), Shape(48, 120, 192, 192)]


def _unjitted_sequence(layer: Any, inputs: jax.Array) -> Candidate:
    return Candidate(lambda: layer(inputs))


def _unjitted_gradient(layer: Any, inputs: jax.Array) -> Candidate:
    gradient = nnx.grad(lambda layer, x: layer(x).sum(), argnums=(0, 1))
    return Candidate(lambda: gradient(layer, inputs)[1])


def _step_operands(layer: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
    return layer.cell.initialize_carry(inputs[:, 0].shape, nnx.Rngs(0)), inputs[:, 0]


def _unjitted_step(layer: Any, inputs: jax.Array) -> Candidate:
    return Candidate(functools.partial(layer.cell, *_step_operands(layer, inputs)))


def _jitted_step(layer: Any, inputs: jax.Array, *, plain_tuple: bool = False) -> Candidate:
    carry, now = _step_operands(layer, inputs)
    carry = tuple(carry) if plain_tuple else carry
    return compiled(lambda *operands: layer.cell(*operands), carry, now)


CALLS = {
    "un-jitted sequence": _unjitted_sequence,
    "un-jitted gradient": _unjitted_gradient,
    "un-jitted step": _unjitted_step,
    "jitted step": _jitted_step,
    "jitted step, plain tuple": functools.partial(_jitted_step, plain_tuple=True),
}


def cases() -> Iterator[Case]:
    for name, shape in itertools.product(CALLS, SHAPES):
        yield Case(f"LSTM {name} {shape}", functools.partial(_candidates, CALLS[name], shape))


def _candidates(call: Callable[[Any, jax.Array], Candidate], shape: Shape) -> Candidates:
    theirs = flax_layer(shape)
    inputs = Work.draw(shape, training=False).inputs
    return {"jaxrnn": call(interop.from_flax(theirs), inputs), "Flax": call(theirs, inputs)}
