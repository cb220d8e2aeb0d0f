"""Keras models that were loaded, and go back out to the other generation."""

import numpy as np
import pytest
from flax import nnx

import interop
from tests.interop.keras import architectures, helpers
from tests.interop.keras.helpers import chain, keras_of, randomised, run_keras, save
from tests.interop.references import MODELS, published
from tests.support import assert_close


@pytest.mark.parametrize(
    ("architecture", "package", "target"),
    [
        (architectures.tagger, "tf_keras", "keras"),
        (architectures.merges, "tf_keras", "keras"),
        (architectures.encoder_decoder, "keras", "tf_keras"),
    ],
)
def test_the_other_generation_gives_the_same_outputs(architecture, package, target, tmp_path):
    source, inputs = architecture(keras_of(package))
    model = interop.from_keras(randomised(source))
    path = interop.export(model, tmp_path / ("a.keras" if target == "keras" else "a.h5")).path
    exported = keras_of(target).models.load_model(path)
    assert_close(run_keras(exported, inputs), run_keras(source, inputs))
    assert exported.inputs[0].shape[1] is None


def small_model(keras, *more):
    layers = keras.layers
    return chain(keras, layers.SimpleRNN(5, name="rnn"), *more, layers.Dense(2, name="head"))


def test_a_fine_tuned_model_is_served_at_any_length(tmp_path):
    tf = pytest.importorskip("tensorflow")
    model = interop.from_keras(small_model(keras_of("tf_keras")))
    for _, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        parameter[...] += 0.1
    loaded = tf.saved_model.load(str(interop.export(model, tmp_path / "saved").path))
    inputs = np.random.default_rng(0).standard_normal((2, 9, 3)).astype("f4")
    assert_close(model(inputs), loaded.serve(inputs))


def test_a_declared_size_is_kept_only_where_it_is_needed():
    keras = keras_of("keras")
    layers, inputs = keras.layers, [keras.Input((6, 3), batch_size=4) for _ in range(2)]
    outputs = [layers.SimpleRNN(2)(inputs[0]), layers.Dense(2)(layers.Flatten()(inputs[1]))]
    exported = interop.to_keras(interop.from_keras(keras.Model(inputs, outputs)))
    assert exported.input_shape == [(None, None, 3), (None, 6, 3)]
    # JAX can run this at any length, and Keras cannot.
    last = layers.Flatten()(layers.SimpleRNN(2, return_sequences=True)(inputs[0])[:, -3:])
    exported = interop.to_keras(interop.from_keras(keras.Model(inputs[0], layers.Dense(2)(last))))
    assert exported.input_shape == (None, 6, 3)


@pytest.mark.parametrize("name", ["a.keras", "saved"])
def test_a_layer_that_cannot_run_is_named(name, tmp_path):
    keras = keras_of("tf_keras")
    source = small_model(keras, keras.layers.Lambda(lambda x: 2 * x, name="twice"))
    model = interop.load(save(source, tmp_path / "source.h5"))
    with pytest.raises(interop.UnsupportedError, match=r"'twice'.*model\.layers"):
        interop.export(model, tmp_path / name)


def test_a_published_keras_1_model_opens_in_keras_3(tmp_path):
    keras = keras_of("keras")
    source, reference, _ = published(MODELS / "keras1-lstm-neural-complete")
    model = keras.models.load_model(interop.export(source, tmp_path / "new.keras").path)
    assert_close(reference["model:output0"], run_keras(model, reference["model:input0"]))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(("package", "sequences"), [("tf_keras", True), ("keras", False)])
def test_bidirectional_around_a_backward_layer(package, sequences, tmp_path):
    keras, inputs = keras_of(package), helpers.sequences()
    inner = keras.layers.SimpleRNN(2, go_backwards=True, return_sequences=sequences)
    other = None if package == "tf_keras" else keras.layers.SimpleRNN(2)
    both = keras.layers.Bidirectional(inner, backward_layer=other)
    source = chain(keras, keras.layers.Masking(), both)
    model, expected = interop.load(save(source, tmp_path / "a.h5")), run_keras(source, inputs)
    assert_close(helpers.run_jitted(model, inputs), expected)
    assert "inputs[:, ::-1]" in model.notes[0]
    assert_close(run_keras(interop.to_keras(model), inputs), expected)
    with pytest.raises(interop.UnsupportedError, match="go_backwards"):
        interop.from_keras(both)


def test_tensorflows_own_functions_and_one_causal_call_keep_their_meaning():
    keras, tf = keras_of("tf_keras"), pytest.importorskip("tensorflow")
    x, attention = keras.Input((6, 3)), keras.layers.Attention()
    y = keras.layers.SimpleRNN(helpers.BATCH, return_sequences=True)(x)  # As wide as the batch.
    outputs = [
        tf.compat.v1.where(y[:, 0, 0] > 0, y[:, 1], y[:, 2]),
        tf.reduce_mean(tf.cast(9.0 * y, "int32"), axis=1),
        attention([y, y], use_causal_mask=True),
        attention([y, y]),
    ]
    source, inputs = randomised(keras.Model(x, outputs)), helpers.sequences()
    model, expected = interop.from_keras(source), run_keras(source, inputs)
    assert_close(helpers.run_jitted(model, inputs), expected)
    assert_close(run_keras(interop.to_keras(model), inputs), expected)
