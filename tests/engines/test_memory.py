"""Temporary memory, as the compiler reports it."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import interop
import jaxrnn
from tests.sequences.batch import HOLES, INPUTS, RESETS, poisoned
from tests.support import (
    FEATURES,
    HIDDEN,
    across_engines,
    assert_close,
    compiled_gradients,
    make,
    normal,
    random_carry,
)


def temporary_bytes(fn, cell, steps, batch=16, width=32):
    sequence = jax.ShapeDtypeStruct((batch, steps, width), np.float32)
    return (
        jax.jit(fn).lower(cell, sequence, sequence).compile().memory_analysis().temp_size_in_bytes
    )


def test_remat_grows_with_the_square_root_of_the_steps():
    def train(remat):
        def fn(cell, inputs, cotangent):
            outputs, pull = jax.vjp(lambda *a: jaxrnn.dynamic_rnn(*a, remat=remat)[1], cell, inputs)
            return outputs, pull(cotangent)

        return fn

    cell = make("lstm", 32, 32)
    long = temporary_bytes(train(True), cell, 10_000)
    assert long * 10 < temporary_bytes(train(False), cell, 10_000)
    assert long < 2.2 * temporary_bytes(train(True), cell, 2_500)


@pytest.mark.parametrize("kind", [nnx.GRUCell, nnx.OptimizedLSTMCell])
def test_a_wide_layer_trains_in_less_memory_than_in_flax(kind):
    def train(layer, inputs, cotangent):
        outputs, pull = jax.vjp(lambda layer, x: layer(x, rngs=nnx.Rngs(0)), layer, inputs)
        return outputs, pull(cotangent)

    theirs = nnx.RNN(kind(512, 512, rngs=nnx.Rngs(0)), rngs=False)
    ours, flax = (
        temporary_bytes(train, layer, 50, batch=32, width=512)
        for layer in (interop.from_flax(theirs), theirs)
    )
    assert 1.3 * ours < flax


@pytest.mark.parametrize("depth", [1, 2])
def test_final_carry_alone_takes_memory_independent_of_the_steps(depth):
    cell = jaxrnn.MultiRNNCell([jaxrnn.ResidualWrapper(make("lstm", 32, 32))] * depth)
    short, long = (
        temporary_bytes(lambda cell, x, _: jaxrnn.dynamic_rnn(cell, x)[0], cell, steps)
        for steps in (2_000, 20_000)
    )
    assert long < 1.1 * short


def test_the_reference_loop_keeps_no_copy_of_the_mask_for_its_gradient():
    def run(cell, inputs):
        return jaxrnn.dynamic_rnn(cell, inputs, mask=HOLES, resets=RESETS, engine="reference")

    kept = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(run, *a)[1], make("gru"), INPUTS))
    flags = [leaf.size for leaf in kept if leaf.dtype == bool and leaf.size >= HOLES.size]
    assert flags == [HOLES.size, RESETS.size]


def test_long_stack_in_segments_changes_no_value():
    inner = jaxrnn.DropoutWrapper(make("gru", HIDDEN), input_rate=0.2)
    inputs, resets = normal(0, 2, 1100, FEATURES), normal(1, 2, 1100) > 2
    steps = {
        "seq_lengths": [1100, 600],
        "resets": resets,
        "reverse": True,
        "rngs": jax.random.key(0),
    }

    def results(engine):
        def run(cell, inputs):
            return jaxrnn.dynamic_rnn(cell, inputs, engine=engine, **steps)

        cell = jaxrnn.MultiRNNCell([make("lstm"), inner])
        return run(cell, inputs), compiled_gradients(lambda x: run(cell, x), inputs)

    assert_close(results("scan"), results("reference"))


@across_engines
@pytest.mark.parametrize("reverse", [False, True])
def test_remat_changes_no_value(reverse, engine):
    inner = jaxrnn.MultiRNNCell([make("lstm"), jaxrnn.ResidualWrapper(make("gru", HIDDEN))])
    cell = jaxrnn.DropoutWrapper(inner, input_rate=0.2, state_rate=0.3)

    def differentiate(**options):
        def run(cell, inputs, carry):
            steps = {"mask": HOLES, "resets": RESETS, "reverse": reverse, "rngs": jax.random.key(0)}
            return jaxrnn.dynamic_rnn(cell, inputs, initial_carry=carry, **steps, **options)

        return compiled_gradients(run, cell, poisoned(INPUTS, HOLES), random_carry(cell, INPUTS))

    assert_close(differentiate(remat=True, engine=engine), differentiate(engine="reference"))


@pytest.mark.parametrize("ragged", [False, True])
def test_no_loop_on_a_cpu_writes_into_a_bfloat16_buffer(ragged):
    """jax 0.10 would convert the whole buffer each time, which takes quadratic time."""

    def loss(cell, inputs, lengths):
        return jaxrnn.dynamic_rnn(cell, inputs, seq_lengths=lengths)[1].sum()

    inputs = jax.ShapeDtypeStruct((16, 500, FEATURES), "bfloat16")
    arguments = make("lstm", dtype="bfloat16"), inputs, np.arange(16) * 30 if ragged else None
    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*arguments)
    program = traced.lower(lowering_platforms=("cpu",)).as_text("hlo")
    written = re.findall(r"= (\w+)\S* (?:dynamic-update-slice|scatter)\(", program)
    assert "f32" in written and "bf16" not in written
