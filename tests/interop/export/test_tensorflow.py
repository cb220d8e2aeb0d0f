"""SavedModels and TF1 checkpoints."""

import pytest

import interop
from jaxrnn import RNN, DropoutWrapper, MultiRNNCell, ResidualWrapper
from tests.interop.export.modules import (
    INPUTS,
    LENGTHS,
    MASK,
    assert_close,
    both,
    gru,
    lstm,
    outputs_of,
    randomised,
    simple,
    stack,
)

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tf_keras")
v1 = tf.compat.v1
FULL = {"use_peepholes": True, "projection_features": 2, "cell_clip": 0.7, "projection_clip": 0.4}


def restored(prefix, build):
    """Runs a graph that is built here, with the checkpoint's variables and no others."""
    with tf.Graph().as_default(), v1.Session() as session:
        outputs = build(tf.constant(INPUTS), sequence_length=LENGTHS, dtype=tf.float32)
        stored = {name for name, _ in tf.train.list_variables(str(prefix))}
        assert {variable.op.name for variable in v1.global_variables()} == stored
        v1.train.Saver().restore(session, str(prefix))
        return session.run(outputs)


def test_every_cell_restores_into_tensorflows_own(tmp_path):
    inner = ResidualWrapper(gru(2, 2, reset_after=False))
    cells = [lstm(**FULL), DropoutWrapper(inner, input_rate=0.5), simple(2, 4, use_bias=False)]
    module = randomised(MultiRNNCell(cells))
    interop.export(module, prefix := tmp_path / "model.ckpt")

    def build(inputs, **options):
        classes = v1.nn.rnn_cell
        full = classes.LSTMCell(5, use_peepholes=True, num_proj=2, cell_clip=0.7, proj_clip=0.4)
        cells = [full, classes.ResidualWrapper(classes.GRUCell(2)), classes.BasicRNNCell(4)]
        return v1.nn.dynamic_rnn(classes.MultiRNNCell(cells), inputs, **options)[0]

    assert_close(restored(prefix, build), outputs_of(module))
    assert_close(outputs_of(interop.load(prefix).layers["rnn"]), outputs_of(module))


@pytest.mark.parametrize(
    ("scope", "forget_bias"), [("basic_lstm_cell", 1.0), ("cudnn_compatible_lstm_cell", 0.0)]
)
def test_a_bidirectional_stack_under_each_lstm_scope(scope, forget_bias, tmp_path):
    module = randomised(stack(both(lstm(), lstm()), both(lstm(10), lstm(10))))
    interop.export(module, prefix := tmp_path / "model.ckpt", lstm_scope=scope)

    def build(inputs, **options):
        for layer in range(2):
            cells = [v1.nn.rnn_cell.BasicLSTMCell(5, forget_bias, name=scope) for _ in range(2)]
            with v1.variable_scope(f"stack_bidirectional_rnn/cell_{layer}"):
                inputs = tf.concat(v1.nn.bidirectional_dynamic_rnn(*cells, inputs, **options)[0], 2)
        return inputs

    assert_close(restored(prefix, build), outputs_of(module))


def test_a_reset_after_gru_has_the_cudnn_compatible_names(tmp_path):
    module = randomised(gru())
    interop.export(module, prefix := tmp_path / "model.ckpt")

    def build(inputs, **_):
        def dense(x, name, width):
            with v1.variable_scope(f"rnn/cudnn_compatible_gru_cell/{name}", reuse=v1.AUTO_REUSE):
                kernel = v1.get_variable("kernel", (x.shape[1], width))
                return x @ kernel + v1.get_variable("bias", (width,))

        states = [tf.zeros((4, 5))]
        for x in tf.unstack(inputs, axis=1):
            h = states[-1]
            r, u = tf.split(tf.sigmoid(dense(tf.concat([x, h], 1), "gates", 10)), 2, 1)
            c = dense(x, "candidate/input_projection", 5)
            c = tf.tanh(c + r * dense(h, "candidate/hidden_projection", 5))
            states.append((1 - u) * c + u * h)
        return tf.stack(states[1:], 1)

    assert_close(restored(prefix, build) * MASK[..., None], outputs_of(module))
    assert_close(outputs_of(interop.load(prefix).layers["rnn"]), outputs_of(module))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: gru(gate_fn="hard_sigmoid_keras2"), {}, "gate_fn.*Keras"),
        (lambda: RNN(simple(), reverse=True), {}, "backwards.*Keras"),
        (lambda: lstm(use_peepholes=True), {"lstm_scope": "basic_lstm_cell"}, "peepholes"),
    ],
)
def test_what_tensorflow_1_cannot_express_is_refused(make, options, message, tmp_path):
    with pytest.raises(interop.UnsupportedError, match=message):
        interop.export(make(), tmp_path / "model.ckpt", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "made_of"),
    [(lambda: stack(simple(), simple(5)), "Keras's layers"), (lambda: lstm(**FULL), "LSTMCell")],
)
def test_a_saved_model_takes_any_batch_and_length(make, made_of, tmp_path):
    module = randomised(make())
    report = interop.export(module, tmp_path / "saved")
    assert made_of in report.notes[0]
    loaded = tf.saved_model.load(str(report.path))
    signature = loaded.signatures["serving_default"]
    outputs = signature(inputs=tf.constant(INPUTS), lengths=tf.constant(LENGTHS))
    assert_close(outputs["outputs"], outputs_of(module))
    assert_close(loaded.serve(INPUTS[:1, :3], [3]), outputs_of(module)[:1, :3])
    back = interop.load(report.path)
    assert_close(outputs_of(stack(*back.layers.values())), outputs_of(module))
