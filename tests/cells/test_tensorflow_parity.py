"""Outputs, final carries and all gradients against TensorFlow 1's cells and Keras's layers.

TensorFlow's variables are the arguments on both sides, so gradients compare directly.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.support import (
    BATCH,
    FEATURES,
    HIDDEN,
    STEPS,
    assert_close,
    compiled_gradients,
    loss_weights,
    new,
    normal,
)

tf = pytest.importorskip("tensorflow")
tf_keras = pytest.importorskip("tf_keras")
keras = pytest.importorskip("keras")
v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INPUTS, LENGTHS = normal(0, BATCH, STEPS, FEATURES), np.array([7, 3, 0, 5], np.int32)


def holding(kind, weights, hidden=HIDDEN, **options):
    cell = new(kind, len(weights["kernel"]), hidden, **options)
    for name, value in weights.items():
        setattr(cell, name, type(cell.kernel)(value))
    return cell


def reordered(array, order):
    blocks = jnp.split(array, len(order), -1)
    return jnp.concatenate([blocks[i] for i in order], -1)


def halves(kernel, width=HIDDEN):
    return {"kernel": kernel[:-width], "recurrent_kernel": kernel[-width:]}


def simple(weights):
    return holding(jaxrnn.SimpleRNNCell, {**halves(next(weights)), "bias": next(weights)})


def lstm(weights, forget_bias=1.0, width=HIDDEN, **options):
    kernel, bias = (reordered(next(weights), [0, 2, 1, 3]) for _ in range(2))
    arrays = {**halves(kernel, width), "bias": bias.at[HIDDEN : 2 * HIDDEN].add(forget_bias)}
    if options:
        f, i, o, projection = (next(weights) for _ in range(4))
        arrays |= {"peepholes": jnp.stack([i, f, o]), "projection_kernel": projection}
    return holding(jaxrnn.LSTMCell, arrays, **options)


def gru(weights):
    gates, gate_bias, candidate, candidate_bias = (next(weights) for _ in range(4))
    arrays = halves(jnp.concatenate([gates, candidate], 1))
    arrays["bias"] = jnp.concatenate([gate_bias, candidate_bias])
    return holding(jaxrnn.GRUCell, arrays, reset_after=False)


def full_lstm(weights):
    options = {"projection_features": 2, "cell_clip": 0.7, "projection_clip": 0.3}
    return lstm(weights, 0.5, 2, use_peepholes=True, activation_fn="relu", **options)


def tf_full_lstm():
    options = {"num_proj": 2, "cell_clip": 0.7, "proj_clip": 0.3, "forget_bias": 0.5}
    return v1.nn.rnn_cell.LSTMCell(HIDDEN, use_peepholes=True, activation=tf.nn.relu, **options)


def narrowing(inputs, outputs):
    return inputs[..., :2] + outputs


def wrapped(weights):
    inner = [
        jaxrnn.DeviceWrapper(lstm(weights), "/cpu:0"),
        jaxrnn.ResidualWrapper(jaxrnn.DropoutWrapper(gru(weights), input_rate=0.5, state_rate=0.5)),
        jaxrnn.ResidualWrapper(full_lstm(weights), residual_fn=narrowing),
    ]
    cell = jaxrnn.DropoutWrapper(jaxrnn.MultiRNNCell(inner), output_rate=0.5)
    cell.eval()
    return cell


def tf_wrapped():
    cells = v1.nn.rnn_cell
    inner = [
        cells.DeviceWrapper(cells.BasicLSTMCell(HIDDEN), "/cpu:0"),
        cells.ResidualWrapper(cells.DropoutWrapper(cells.GRUCell(HIDDEN))),
        cells.ResidualWrapper(tf_full_lstm(), narrowing),
    ]
    return cells.DropoutWrapper(cells.MultiRNNCell(inner))


PAIRS = {
    "BasicRNNCell": (lambda: v1.nn.rnn_cell.BasicRNNCell(HIDDEN), simple),
    "BasicLSTMCell": (lambda: v1.nn.rnn_cell.BasicLSTMCell(HIDDEN), lstm),
    "LSTMCell": (tf_full_lstm, full_lstm),
    "GRUCell": (lambda: v1.nn.rnn_cell.GRUCell(HIDDEN), gru),
    "MultiRNNCell": (
        lambda: v1.nn.rnn_cell.MultiRNNCell([tf_full_lstm(), v1.nn.rnn_cell.GRUCell(HIDDEN)]),
        lambda weights: jaxrnn.MultiRNNCell([full_lstm(weights), gru(weights)]),
    ),
    "wrappers": (tf_wrapped, wrapped),
}


def tf_loss(results):
    leaves = tf.nest.flatten(results)
    weights = loss_weights([np.zeros(leaf.shape, np.float32) for leaf in leaves])
    return sum(tf.reduce_sum(a * np.asarray(w)) for a, w in zip(leaves, weights, strict=True))


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("name", PAIRS)
def test_tf1_cells(name, directions):
    make_theirs, make_ours = PAIRS[name]
    with tf.Graph().as_default(), v1.Session() as session:
        cells, inputs = [make_theirs() for _ in range(directions)], tf.constant(INPUTS)
        seeds = iter(range(1, 99))
        starts = tf.nest.map_structure(
            lambda size: tf.constant(normal(next(seeds), BATCH, size)),
            tuple(cell.state_size for cell in cells),
        )
        if directions == 1:
            outputs, final = v1.nn.dynamic_rnn(cells[0], inputs, LENGTHS, starts[0])
        else:
            outputs, final = v1.nn.bidirectional_dynamic_rnn(*cells, inputs, LENGTHS, *starts)
        variables = v1.trainable_variables()
        arguments = variables, inputs, starts
        gradients = tf.gradients(tf_loss((final, outputs)), tf.nest.flatten(arguments))
        session.run([v.assign(0.5 * normal(next(seeds), *v.shape)) for v in variables])
        arguments, expected = session.run((arguments, ((final, outputs), gradients)))

    def run(weights, inputs, starts):
        weights = iter(weights)
        layers = [jaxrnn.RNN(make_ours(weights)) for _ in range(directions)]
        layer = layers[0] if directions == 1 else jaxrnn.Bidirectional(*layers, merge_fn="pair")
        carry = starts[0] if directions == 1 else starts
        return layer(inputs, seq_lengths=LENGTHS, initial_carry=carry, return_carry=True)

    assert_close(compiled_gradients(run, *arguments), expected)


@pytest.mark.parametrize(
    ("package", "kind", "options", "gate_fn"),
    [
        (keras, "LSTM", {}, "sigmoid"),
        (keras, "GRU", {}, "sigmoid"),
        (keras, "LSTM", {"recurrent_activation": "hard_sigmoid"}, "hard_sigmoid_keras3"),
        (
            tf_keras,
            "GRU",
            {"recurrent_activation": "hard_sigmoid", "reset_after": False},
            "hard_sigmoid_keras2",
        ),
    ],
)
def test_keras_layers(package, kind, options, gate_fn):
    layer = getattr(package.layers, kind)(
        HIDDEN, return_sequences=True, return_state=True, **options
    )
    layer.build(INPUTS.shape)
    weights = [0.5 * normal(i, *w.shape) for i, w in enumerate(layer.weights)]
    layer.set_weights(weights)
    start = [normal(5 + i, BATCH, HIDDEN) for i in range(2 if kind == "LSTM" else 1)]
    inputs, state = tf.Variable(INPUTS), [tf.Variable(leaf) for leaf in start]
    with tf.GradientTape() as tape:
        outputs, *final = layer(1 * inputs, initial_state=[1 * leaf for leaf in state[::-1]])
        loss = tf_loss(results := (final[::-1], outputs))
    expected = results, tape.gradient(loss, [layer.weights, inputs, state])

    def run(weights, inputs, start):
        kernel, recurrent, bias = (
            w if kind == "LSTM" else reordered(w, [1, 0, 2]) for w in weights
        )
        arrays = {"kernel": kernel, "recurrent_kernel": recurrent, "bias": bias}
        if bias.ndim == 2:
            arrays["bias"] = bias[0] + bias[1].at[-HIDDEN:].set(0)
            arrays["hidden_bias"] = bias[1, -HIDDEN:]
        placement = {"reset_after": bias.ndim == 2} if kind == "GRU" else {}
        cell = holding(getattr(jaxrnn, f"{kind}Cell"), arrays, gate_fn=gate_fn, **placement)
        return jaxrnn.dynamic_rnn(cell, inputs, initial_carry=start)

    assert_close(compiled_gradients(run, weights, INPUTS, start), expected)
