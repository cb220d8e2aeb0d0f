"""Keras models inside TensorFlow's object graphs: SavedModels and TF2 checkpoints."""

import numpy as np
import pytest

import interop
from interop._hints import Hints
from interop._load import read
from tests.interop.keras.architectures import cells, nested, tagger
from tests.interop.keras.helpers import (
    FEATURES,
    STEPS,
    assert_reads_as,
    keras_of,
    randomised,
    run_keras,
    save,
    sequences,
)
from tests.support import assert_close


@pytest.mark.parametrize("architecture", [tagger, nested, cells])
def test_saved_model_is_described_as_the_model_in_memory(architecture, tmp_path):
    source = randomised(architecture(keras_of("tf_keras"))[0])
    folder = save(source, tmp_path / "saved", save_traces=False)
    assert_reads_as(interop.from_keras(source).describe(), folder)


@pytest.fixture(scope="module")
def subclassed():
    keras = keras_of("tf_keras")

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            gru = keras.layers.GRU(5, activation="softsign", return_sequences=True)
            self.encoder = keras.layers.Bidirectional(gru, merge_mode="sum", name="both")
            self.head = keras.layers.Dense(2, name="head")

        def call(self, x):
            return self.head(self.encoder(x))

        def get_config(self):
            return {}

    model = Classifier()
    run_keras(model, sequences())
    return randomised(model)


def test_subclassed_model_gives_its_layers_with_their_recorded_options(subclassed, tmp_path):
    folder = save(subclassed, tmp_path / "saved", save_traces=False)
    for model in (interop.load(folder), interop.from_keras(subclassed)):
        assert list(model.layers) == ["both"]
        assert model.assumptions == []
        assert_close(model.layers["both"](sequences()), subclassed.encoder(sequences()))
        kernels = [array for name, array in model.tensors.items() if "head/kernel" in name]
        np.testing.assert_array_equal(kernels, [subclassed.head.kernel.numpy()])
        with pytest.raises(interop.UnsupportedError, match="Python code"):
            model(sequences())


def test_checkpoint_without_architecture_asks_for_what_it_lacks(subclassed, tmp_path):
    subclassed.save_weights(tmp_path / "weights")
    with pytest.raises(interop.UnrecordedError, match=r"encoder\.activation.*encoder\.merge_mode"):
        read(tmp_path / "weights")
    values = {"activation": "softsign", "recurrent_activation": "sigmoid", "merge_mode": "sum"}
    model = interop.load(tmp_path / "weights", values=values)
    assert_close(model.layers["encoder"](sequences()), subclassed.encoder(sequences()))
    assert len(model.tensors) == 2


def test_architecture_finds_the_model_inside_a_training_checkpoint(tmp_path):
    keras, tf = keras_of("tf_keras"), pytest.importorskip("tensorflow")
    source = keras.Sequential([keras.layers.SimpleRNN(5, input_shape=(STEPS, FEATURES))])
    optimizer = keras.optimizers.Adam()
    optimizer.build(randomised(source).trainable_variables)
    prefix = tf.train.Checkpoint(optimizer=optimizer, net=source).save(tmp_path / "step")
    (tmp_path / "model.json").write_text(source.to_json())
    hints = Hints(architecture=tmp_path / "model.json")
    assert_reads_as(interop.from_keras(source).describe(), prefix, hints)


def test_metrics_are_listed_as_skipped(tmp_path):
    keras = keras_of("tf_keras")
    source = keras.Sequential([keras.layers.SimpleRNN(2, input_shape=(STEPS, FEATURES))])
    source.compile("sgd", "mse", run_eagerly=True)
    source.test_on_batch(sequences(), np.zeros((len(sequences()), 2)))
    found = read(save(source, tmp_path / "saved"))
    assert found.tensors == {}
    assert any("metrics" in name for name in found.skipped)
