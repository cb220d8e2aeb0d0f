import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from tests import oracle
from tests.support import (
    BATCH,
    CELLS,
    FEATURES,
    HIDDEN,
    STEPS,
    assert_close,
    make,
    normal,
    random_carry,
    results_and_gradients,
)

INPUTS = normal(0, BATCH, STEPS, FEATURES)


@pytest.mark.parametrize("name", CELLS)
def test_stepping_by_hand_follows_the_equations(name):
    cell = make(name)
    carry = start = random_carry(cell, INPUTS)
    outputs = []
    for t in range(STEPS):
        carry, y = cell(carry, INPUTS[:, t])
        outputs.append(y)
    assert_close((carry, np.stack(outputs, 1)), oracle.run(cell, INPUTS, start))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lstm", {"gate_fn": "hard_sigmoid_keras2", "activation_fn": "relu", "use_bias": False}),
        ("gru", {"gate_fn": jax.nn.hard_sigmoid, "use_bias": False}),
    ],
)
def test_activations_and_no_bias(name, options):
    cell = make(name, **options)
    arguments = cell, INPUTS, random_carry(cell, INPUTS)
    found = results_and_gradients(
        lambda c, x, s: jaxrnn.dynamic_rnn(c, x, initial_carry=s), *arguments
    )
    oracle.assert_matches(oracle.run, arguments, *found)
    assert len(jax.tree.leaves(cell)) == 2


@pytest.mark.parametrize("name", ["full_lstm", "gru"])
def test_runs_in_flax_rnn(name):
    cell = make(name)
    start = cell.initialize_carry((BATCH, FEATURES))
    assert_close(nnx.RNN(cell)(INPUTS, return_carry=True), oracle.run(cell, INPUTS, start))


@pytest.mark.parametrize("container", [tuple, list, lambda leaves: jaxrnn.LSTMState(*leaves)])
def test_carry_returns_in_its_container(container):
    cell = make("lstm")
    carry = container(random_carry(cell, INPUTS))
    assert type(cell(carry, INPUTS[:, 0])[0]) is type(carry)
    assert type(jaxrnn.dynamic_rnn(cell, INPUTS, initial_carry=carry)[0]) is type(carry)


def test_initial_weights():
    cell = jaxrnn.LSTMCell(FEATURES, HIDDEN, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(cell.bias[...], np.repeat([0, 1, 0, 0], HIDDEN))
    blocks = np.split(np.asarray(cell.recurrent_kernel[...]), 4, axis=1)
    assert_close([block.T @ block for block in blocks], [np.eye(HIDDEN)] * 4)
    assert not np.allclose(blocks[0], blocks[1])


def test_initialisers_are_used():
    names = ("kernel_init", "recurrent_kernel_init", "bias_init")
    options = {name: nnx.initializers.constant(i + 2) for i, name in enumerate(names)}
    cell = jaxrnn.CudnnCompatibleGRUCell(FEATURES, HIDDEN, rngs=nnx.Rngs(0), **options)
    parameters = cell.kernel, cell.recurrent_kernel, cell.bias, cell.hidden_bias
    assert [np.unique(p[...]).tolist() for p in parameters] == [[2], [3], [4], [4]]


@pytest.mark.parametrize("as_module", [False, True])
def test_activation_with_parameters_is_trained(as_module):
    def run(engine, slope):
        module = nnx.PReLU()
        module.negative_slope = nnx.Param(slope)
        activation = module if as_module else lambda a: jnp.where(a > 0, a, slope * a)
        cell = make("simple")
        cell.activation_fn = nnx.data(activation) if as_module else activation
        return jaxrnn.dynamic_rnn(cell, INPUTS, engine=engine)

    found, expected = (
        results_and_gradients(lambda slope, e=engine: run(e, slope), jnp.array(0.3))
        for engine in ("auto", "reference")
    )
    assert_close(found, expected)
    assert found[1][0] != 0


def test_clip_keeps_nan_and_as_in_tensorflow_passes_the_gradient_at_its_bound():
    cell = make("lstm", cell_clip=0.5, gate_fn=jnp.ones_like, activation_fn=jnp.zeros_like)
    c = jnp.array([0.5, -0.5, 0.7, -0.7, jnp.nan])

    def step(c):
        return cell((c, jnp.zeros(HIDDEN)), INPUTS[0, 0])[0][0]

    np.testing.assert_array_equal(step(c), [0.5, -0.5, 0.5, -0.5, np.nan])
    np.testing.assert_array_equal(jax.grad(lambda c: step(c).sum())(c)[:4], [1, 1, 0, 0])


def test_subclass_is_run_through_its_overrides():
    class Doubling(jaxrnn.GRUCell):
        def __call__(self, carry, inputs):
            carry, outputs = super().__call__(carry, inputs)
            return carry, 2 * outputs

    plain, doubling = (
        kind(FEATURES, HIDDEN, rngs=nnx.Rngs(0)) for kind in (jaxrnn.GRUCell, Doubling)
    )
    assert_close(jaxrnn.RNN(doubling)(INPUTS), 2 * jaxrnn.RNN(plain)(INPUTS))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (jaxrnn.LSTMCell, {"gate_fn": "hard_sigmoid"}, "slope 0.2 in Keras 2 and 1/6"),
        (jaxrnn.LSTMCell, {"activation_fn": "tahn"}, "Unknown activation 'tahn'"),
        (jaxrnn.LSTMCell, {"projection_clip": 1.0}, "needs a projection"),
        (jaxrnn.LSTMCell, {"cell_clip": -1}, "must be positive"),
        (jaxrnn.LSTMCell, {"projection_features": 0}, "positive integer"),
        (jaxrnn.GRUCell, {"dtype": jnp.int32}, "floating-point"),
        (jaxrnn.CudnnCompatibleGRUCell, {"reset_after": False}, "Use GRUCell"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(FEATURES, HIDDEN, rngs=nnx.Rngs(0), **options)


def test_wrong_widths_name_both_shapes():
    cell = make("gru")
    with pytest.raises(ValueError, match=r"in_features=3 .* \(4, 2\)"):
        cell(jnp.zeros((BATCH, HIDDEN)), INPUTS[:, 0, :2])
    with pytest.raises(ValueError, match=r"\(1, 5\).*needs \(4, 5\)"):
        cell(jnp.zeros((1, HIDDEN)), INPUTS[:, 0])
