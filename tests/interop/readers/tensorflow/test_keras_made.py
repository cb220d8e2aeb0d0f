"""TF2 checkpoints, SavedModels and frozen graphs of Keras layers."""

import re

import numpy as np
import pytest

import interop
from interop._errors import InteropError, UnrecordedError
from interop._hints import Hints
from interop._load import read
from interop.verification._tf1_graph import graph_runners
from tests.interop.keras.helpers import chain
from tests.interop.readers._comparing import FEATURES, INPUTS, run
from tests.interop.readers.tensorflow._writing import cells, save_arrays, tf, v1, write
from tests.support import assert_close

SIGNATURE = [tf.TensorSpec([None, INPUTS.shape[1], FEATURES])]


def assert_layers_give(model, expected):
    x = INPUTS
    for layer in model.layers.values():
        _, x = run(layer, x)
    assert_close(x, np.asarray(expected))


@pytest.fixture(scope="module")
def keras2():
    keras = pytest.importorskip("tf_keras")
    gru = keras.layers.GRU(6, "relu", "hard_sigmoid", return_sequences=True)
    return chain(keras, gru, keras.layers.Dense(2), shape=INPUTS.shape[1:])


def test_a_checkpoint_needs_its_architecture_or_its_options(tmp_path, keras2):
    keras2.save_weights(str(tmp_path / "weights.01"))
    with pytest.raises(UnrecordedError, match="activation"):
        read(tmp_path)
    (tmp_path / "model.json").write_text(keras2.to_json(), "utf-8-sig")
    model = interop.load(tmp_path / "weights.01", architecture=tmp_path / "model.json")
    assert model.format == "TF2 checkpoint"
    assert_close(model(INPUTS), keras2(INPUTS).numpy())


def test_a_saved_model_with_and_without_its_keras_metadata(tmp_path, keras2):
    keras2.save(tmp_path, save_traces=False)
    assert_close(interop.load(tmp_path)(INPUTS), keras2(INPUTS).numpy())
    metadata = tmp_path / "keras_metadata.pb"
    metadata.write_bytes(metadata.read_bytes()[:99])
    with pytest.raises(InteropError, match=r"keras_metadata\.pb is truncated"):
        read(tmp_path)
    metadata.unlink()
    with pytest.raises(UnrecordedError, match="activation"):  # Nor has it a graph.
        read(tmp_path)


def test_a_traced_module_is_read_from_its_graph(tmp_path, keras2):
    module = tf.Module()
    module.weights = list(keras2.weights)
    module.call = tf.function(keras2, input_signature=SIGNATURE)
    tf.saved_model.save(module, tmp_path)
    model = interop.load(tmp_path)
    assert (model.format, len(model.tensors)) == ("TF2 SavedModel", 2)
    assert_layers_give(model, keras2.layers[0](INPUTS))


def test_tf1_cells_in_an_object_checkpoint(tmp_path):
    cell = cells.MultiRNNCell([cells.BasicLSTMCell(6), cells.GRUCell(2)])
    expected, _ = v1.nn.dynamic_rnn(cell, tf.constant(INPUTS), dtype=tf.float32)
    prefix = tf.train.Checkpoint(cell=cell).save(tmp_path / "model")
    assert_layers_give(interop.load(prefix, assume_defaults=True), expected)


def test_keras_layers_in_a_tf1_checkpoint(tmp_path):
    keras = pytest.importorskip("tf_keras")

    def build(feeds):
        options = {"recurrent_activation": "hard_sigmoid", "return_sequences": True}
        return keras.layers.Bidirectional(keras.layers.GRU(6, **options))(feeds.x), ()

    written = write(tmp_path, build)
    written.load()
    (tmp_path / "model.meta").unlink()
    written.load(values={"recurrent_activation": "hard_sigmoid"}, assume_defaults=True)
    # As TensorFlow 1 named them, when the hard sigmoid was the default.
    old = {re.sub(r"gru_cell\w*/", "", name): array for name, array in written.variables.items()}
    written.path = save_arrays(tmp_path / "old", old)
    written.load(assume_defaults=True)


def test_a_keras_3_export_is_read_from_its_graph(tmp_path):
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Keras 3 runs on another backend.")
    inner = keras.layers.GRU(6, recurrent_activation="hard_sigmoid", return_sequences=True)
    gru = keras.layers.GRU(2, "silu", reset_after=False, use_bias=False, return_sequences=True)
    source = chain(
        keras, keras.layers.Bidirectional(inner, "ave", name="both"), gru, shape=INPUTS.shape[1:]
    )
    source.export(tmp_path, verbose=False)
    model = interop.load(tmp_path)
    assert not model.assumptions
    assert_layers_give(model, source(INPUTS))
    first = next(iter(graph_runners(tmp_path, Hints()).values()))
    assert_close(first(INPUTS).outputs, np.asarray(source.layers[0](INPUTS)))


@pytest.mark.parametrize("lowered", [True, False])
def test_frozen_functions(tmp_path, lowered):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras = pytest.importorskip("tf_keras")
    options = {"return_sequences": True, "dropout": 0.5, "go_backwards": True}
    layers = [
        keras.layers.LSTM(6, recurrent_dropout=0.5, **options),
        keras.layers.SimpleRNN(2, unroll=True, **options),
    ]
    source = chain(keras, *layers, shape=INPUTS.shape[1:])
    function = tf.function(source).get_concrete_function(*SIGNATURE)
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=lowered)
    (tmp_path / "frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    assert_layers_give(interop.load(tmp_path / "frozen.pb"), source(INPUTS))
    x = INPUTS
    for runner in graph_runners(tmp_path / "frozen.pb", Hints()).values():
        x = runner(x).outputs
    assert_close(x, source(INPUTS).numpy())
