"""`while_loop` against TensorFlow's `raw_rnn`, on a decoder that reads its own output."""

import jax
import numpy as np
import pytest

import jaxrnn
from tests.control.helpers import drawn
from tests.support import assert_close, normal

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tf_keras")

BATCH, FEATURES, HIDDEN, LIMIT = 6, 3, 5, 7
FIRST, C, H = normal(0, BATCH, FEATURES), normal(1, BATCH, HIDDEN), normal(2, BATCH, HIDDEN)
FEEDBACK, BUDGET = normal(3, HIDDEN, FEATURES), np.float32([0, 0.3, 0.01, 0.5, 0.2, 99])


def run_tensorflow(cell):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        theirs, feedback = v1.nn.rnn_cell.LSTMCell(HIDDEN, forget_bias=0), tf.constant(FEEDBACK)

        def loop_fn(time, output, state, left):
            if output is None:
                start = v1.nn.rnn_cell.LSTMStateTuple(tf.constant(C), tf.constant(H))
                return (
                    tf.constant(BUDGET <= 0),
                    tf.constant(FIRST),
                    start,
                    None,
                    tf.constant(BUDGET),
                )
            left -= tf.abs(output[:, 0])
            return (left <= 0) | (time >= LIMIT), output @ feedback, state, output, left

        outputs, state, _ = v1.nn.raw_rnn(theirs, loop_fn)
        outputs = tf.transpose(outputs.stack(), (1, 0, 2))
        gradients = tf.gradients(outputs**2, feedback)
        kernel = np.concatenate([cell.kernel[...], cell.recurrent_kernel[...]])
        for variable, value in zip(theirs.weights, (kernel, cell.bias[...]), strict=True):
            i, f, g, o = np.split(np.asarray(value), 4, -1)
            session.run(variable.assign(np.concatenate([i, g, f, o], -1)))
        return session.run((state, outputs, gradients))


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_reproduces_raw_rnn_in_values_and_gradients():
    cell = drawn(lambda rngs: jaxrnn.LSTMCell(FEATURES, HIDDEN, rngs=rngs))

    def loss(feedback):
        def body(carry):
            state, y = cell(*carry[:2])
            return (state, y @ feedback, carry[2] - abs(y[0])), y

        init = jaxrnn.LSTMState(C, H), FIRST, BUDGET
        result = jaxrnn.while_loop(
            lambda c: c[2] > 0, body, init, max_steps=LIMIT, has_outputs=True
        )
        return (result.outputs**2).sum(), result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(FEEDBACK)
    assert len(set(result.steps.tolist())) > 3
    assert_close((result.carry[0], result.outputs, gradient), run_tensorflow(cell))
