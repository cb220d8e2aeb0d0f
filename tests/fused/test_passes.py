"""Layouts, masking and transforms of the fused engine, with its sweeps run by XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxrnn
from tests import oracle
from tests.fused.cases import Case, assert_accurate, check
from tests.fused.simulation import on_gpu
from tests.sequences.batch import HOLES, INPUTS, RESETS
from tests.support import assert_close, compiled_gradients, make, random_carry


@pytest.fixture(autouse=True)
def _auto_takes_the_fused_passes():
    with on_gpu():
        yield


def uses_sweeps(fn, *args):
    return "needs an NVIDIA GPU" in jaxrnn.which_engine(fn, *args)[0].reason


@pytest.mark.parametrize("name", ["simple", "lstm", "gru"])
def test_against_float64(name):
    reverse, cell = name != "lstm", make(name)

    def run(cell, inputs, carry):
        options = {"mask": HOLES, "resets": RESETS, "reverse": reverse, "keep_order": True}
        return jaxrnn.dynamic_rnn(cell, inputs, initial_carry=carry, **options)

    def expected(cell, inputs, carry):
        return oracle.run(cell, inputs, carry, HOLES, RESETS, reverse)

    arguments = cell, INPUTS, random_carry(cell, INPUTS)
    assert uses_sweeps(run, *arguments)
    oracle.assert_matches(expected, arguments, *compiled_gradients(run, *arguments))


@settings(max_examples=4)
@given(
    st.builds(
        Case,
        cell=st.sampled_from(["lstm", "gru", "simple"]),
        hidden=st.sampled_from([1, 5, 65]),
        batch=st.sampled_from([1, 3]),
        steps=st.integers(1, 5),
        ragged=st.booleans(),
        resets=st.booleans(),
        dropout=st.sampled_from([None, "each step", "variational"]),
        direction=st.sampled_from(["forward", "reverse", "both"]),
        dtype=st.just("float32"),
        options=st.just(()),
    )
)
@example(Case("lstm", 70, 17, 6, True, True, "each step", "both"))
def test_against_the_reference(case):
    check(case, "auto", tolerance=1e-5)


def test_the_carry_of_an_empty_row_reaches_no_gradient():
    cell, lengths = make("gru"), np.array([3, 0, 7, 1])

    def gradients(cell, carry):
        run = jaxrnn.dynamic_rnn
        return jax.grad(
            lambda c: run(c, INPUTS, seq_lengths=lengths, initial_carry=carry)[1].sum()
        )(cell)

    carry, gradients = random_carry(cell, INPUTS), jax.jit(gradients)
    assert_close(gradients(cell, carry.at[1].set(jnp.nan)), gradients(cell, carry))


def test_both_directions_of_a_long_stack_keep_their_dropout_masks():
    cell = jaxrnn.MultiRNNCell([jaxrnn.DropoutWrapper(make("simple"), input_rate=0.5)])
    layer, inputs = jaxrnn.Bidirectional(*[jaxrnn.RNN(cell)] * 2), np.tile(INPUTS, (1, 150, 1))
    run = functools.partial(layer, inputs, rngs=jax.random.key(0))
    assert_close(run(), run(engine="reference"))


def _stacked(tree):
    return jax.tree.map(lambda a: jnp.stack([a, a / 2]), tree)


TRANSFORMS = {
    "jvp": lambda f, *a: jax.jvp(f, a, a),
    "second derivative": lambda f, *a: jax.jvp(jax.grad(lambda *a: f(*a).sum()), a, a),
    "vmap over data": lambda f, layer, x: jax.vmap(jax.grad(lambda x: f(layer, x).sum()))(
        _stacked(x)
    ),
    "vmap over cotangents": lambda f, *a: jax.jacrev(lambda *a: f(*a).sum((0, 1)))(*a),
    "remat": lambda f, *a: jax.grad(lambda *a: f(*a, remat=True).sum())(*a),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    def run(engine):
        def call(layer, inputs, **options):
            return layer(inputs, engine=engine, **options)

        return jax.jit(lambda *a: TRANSFORMS[name](call, *a))(
            jaxrnn.RNN(make("gru")), INPUTS[:, :4]
        )

    assert_accurate(run("auto"), run("reference"), 1e-5)


def test_without_jit():
    layer, inputs = jaxrnn.RNN(make("simple")), INPUTS[:, :2]
    with jax.disable_jit():
        outputs = layer(inputs)
    assert_close(outputs, layer(inputs, engine="reference"))
