"""JAX's transformations give under the default engine what they give under the plain scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxrnn
from tests.sequences.batch import HOLES, INPUTS, LENGTHS, RESETS
from tests.sequences.cells import both_ways
from tests.support import (
    FEATURES,
    HIDDEN,
    across_engines,
    assert_close,
    compilations,
    make,
    normal,
    random_like,
    weighted_sum,
)


def loss(options, cell, inputs, lengths=LENGTHS):
    return weighted_sum(jaxrnn.dynamic_rnn(cell, inputs, seq_lengths=lengths, **options))


def forward_mode(fn):
    return lambda *args: jax.jvp(fn, args, random_like(args))[1]


def reverse_mode(fn):
    return jax.grad(lambda *args: weighted_sum(fn(*args)), (0, 1))


def over_rows(fn):
    return lambda cell, inputs: jax.vmap(fn, (None, 0, 0))(cell, inputs, LENGTHS)


def over_cells(fn):
    def run(cell, inputs):
        return jax.vmap(fn, (0, None))(jax.tree.map(lambda a: jnp.stack([a, -a]), cell), inputs)

    return run


def in_loop(fn):
    return lambda cell, x: jax.lax.map(lambda gain: fn(cell, gain * x), jnp.array([1.0, 2.0]))


TRANSFORMS = {
    "jvp": forward_mode,
    "jvp of grad": lambda f: forward_mode(reverse_mode(f)),
    "grad of grad": lambda f: reverse_mode(reverse_mode(f)),
    "grad of jvp": lambda f: reverse_mode(forward_mode(f)),
    "jvp of jvp": lambda f: forward_mode(forward_mode(f)),
    "hessian": lambda f: jax.hessian(f, 1),
    "grad of checkpoint": lambda f: reverse_mode(jax.checkpoint(f)),
    "grad of a loop": lambda f: reverse_mode(in_loop(f)),
    "grad of vmap over data": lambda f: reverse_mode(over_rows(f)),
    "vmap of grad over data": lambda f: over_rows(jax.grad(f, (0, 1))),
    "grad of vmap over parameters": lambda f: reverse_mode(over_cells(f)),
    "vmap of grad over parameters": lambda f: over_cells(reverse_mode(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformations(transform):
    cell = make(["full_lstm", "gru", "gru_before"][list(TRANSFORMS).index(transform) % 3])
    found, expected = (
        jax.jit(TRANSFORMS[transform](functools.partial(loss, {"engine": engine})))(cell, INPUTS)
        for engine in ("auto", "reference")
    )
    assert_close(found, expected)


@pytest.mark.parametrize("transform", ["jvp of grad", "grad of vmap over data"])
def test_transformations_with_remat(transform):
    found, expected = (
        jax.jit(TRANSFORMS[transform](functools.partial(loss, options)))(make("gru"), INPUTS)
        for options in ({"remat": True}, {"engine": "reference"})
    )
    assert_close(found, expected)


def test_without_jit():
    gradient = jax.grad(functools.partial(loss, {}), (0, 1))
    with jax.disable_jit():
        found = gradient(make("gru"), INPUTS)
    assert_close(found, gradient(make("gru"), INPUTS))


def wrapped_model():
    cell = jaxrnn.DropoutWrapper(
        make("gru", 2 * HIDDEN, 2 * HIDDEN), input_rate=0.2, state_rate=0.2
    )
    stack = jaxrnn.MultiRNNCell([jaxrnn.ResidualWrapper(cell)])
    return jaxrnn.StackedRNN([both_ways(), jaxrnn.RNN(stack, reverse=True)], return_carry=True)


def test_export_with_symbolic_batch_and_time():
    model = wrapped_model()

    def run(inputs, lengths, resets):
        return model(inputs, seq_lengths=lengths, resets=resets, rngs=jax.random.key(0))

    shapes = export.symbolic_args_specs(
        (INPUTS, np.int32(LENGTHS), RESETS), ["b, t, _", "b", "b, t"]
    )
    exported = export.export(jax.jit(run), platforms=("cpu", "cuda", "tpu"))(*shapes)
    exported = export.deserialize(exported.serialize())
    assert_close(exported.call(INPUTS, LENGTHS, RESETS), run(INPUTS, LENGTHS, RESETS))
    other = normal(1, 1, 2, FEATURES), np.array([1]), np.zeros((1, 2), bool)
    assert exported.call(*other)[1].shape == (1, 2, 2 * HIDDEN)


@pytest.mark.parametrize("options", [{}, {"engine": "reference"}, {"remat": True}])
def test_training_lowers_for_accelerators_and_runs_here(options):
    def objective(model, inputs):
        return weighted_sum(
            model(inputs, mask=HOLES, resets=RESETS, rngs=jax.random.key(0), **options)
        )

    structure = jax.tree.structure(model := wrapped_model())
    gradient = jax.jit(
        lambda leaves, x: jax.tree.leaves(jax.grad(objective)(structure.unflatten(leaves), x))
    )
    arguments = jax.tree.leaves(model), INPUTS
    exported = export.export(gradient, platforms=("cuda", "tpu", "cpu"))(*arguments)
    assert exported.platforms == ("cuda", "tpu", "cpu")
    if not options:
        assert_close(exported.call(*arguments), gradient(*arguments))


def test_one_step_lowers_for_accelerators():
    cell = make("full_lstm")
    carry = tuple(cell.initialize_carry(INPUTS[:, 0].shape))
    exported = export.export(jax.jit(lambda *a: cell(*a)), platforms=("cuda", "tpu", "cpu"))(
        carry, INPUTS[:, 0]
    )
    assert_close(exported.call(carry, INPUTS[:, 0]), cell(carry, INPUTS[:, 0]))


def test_second_unjitted_call_with_new_lengths_compiles_nothing():
    def train(model, lengths):
        return weighted_sum(model(INPUTS[:, :6], seq_lengths=lengths, rngs=jax.random.key(0)))

    for fn in (train, jax.grad(train)):
        with compilations() as first:
            fn(wrapped_model(), [6, 2, 1, 0])
        with compilations() as second:
            fn(wrapped_model(), [1, 2, 3, 4])
        assert first and not second


@across_engines
@pytest.mark.parametrize("unroll", [True, 3])
def test_unrolling(unroll, engine):
    cell = make("lstm")
    run = jax.jit(lambda x: jaxrnn.dynamic_rnn(cell, x, unroll=unroll, engine=engine))
    assert_close(run(INPUTS), jaxrnn.dynamic_rnn(cell, INPUTS))
    assert ("while" in run.lower(INPUTS).as_text()) == (unroll is not True)
