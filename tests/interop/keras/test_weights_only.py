"""Files of weights without an architecture: nothing is guessed."""

import json

import h5py
import numpy as np
import pytest

import interop
from interop._hints import Hints
from interop._load import read
from tests.interop.keras.helpers import (
    FEATURES,
    PACKAGES,
    STEPS,
    chain,
    keras_of,
    save,
    save_apart,
    sequences,
)
from tests.support import assert_close


@pytest.mark.parametrize(
    ("package", "name"),
    [("tf_keras", "w.h5"), ("tf_keras", "w.weights.h5"), ("keras", "w.weights.h5")],
)
def test_defaults_describe_default_layers_as_the_architecture_does(package, name, tmp_path):
    keras = keras_of(package)
    layers, sequence = keras.layers, {"return_sequences": True}
    inner = keras.Sequential(
        [keras.Input((STEPS, 4)), layers.GRU(5, reset_after=False, **sequence), layers.Dense(7)]
    )
    source = chain(
        keras,
        layers.Bidirectional(layers.LSTM(2, **sequence)),
        inner,
        layers.SimpleRNN(4, **sequence),
        layers.GRU(3, use_bias=False, **sequence),
        layers.RNN([layers.LSTMCell(5), layers.LSTMCell(2)]),
    )
    source.save_weights(tmp_path / name)
    with pytest.raises(interop.UnrecordedError) as refusal:
        read(tmp_path / name)
    for option in ("recurrent_activation", "go_backwards", "merge_mode", "reset_after"):
        assert option in str(refusal.value)

    found = read(tmp_path / name, Hints(assume_defaults=True))
    expected = interop.from_keras(source).describe()
    assert sorted(map(repr, found.layers.values())) == sorted(map(repr, expected.layers.values()))
    assert sorted(array.shape for array in found.tensors.values()) == [(5, 7), (7,)]
    assert not any(assumption.given for assumption in found.assumptions)


@pytest.mark.parametrize("package", PACKAGES)
def test_values_settle_the_open_options(package, tmp_path):
    keras = keras_of(package)
    options = {"activation": "softsign", "go_backwards": True}
    layer = keras.layers.GRU(
        5, recurrent_activation="hard_sigmoid", return_sequences=True, **options
    )
    chain(keras, layer).save_weights(path := tmp_path / "w.weights.h5")
    with pytest.raises(interop.InteropError, match="does not say which wrote it"):
        interop.load(path, values={**options, "recurrent_activation": "hard_sigmoid"})
    slope = "hard_sigmoid_keras3" if package == "keras" else "hard_sigmoid_keras2"
    model = interop.load(path, values={**options, "gru.recurrent_activation": slope})
    assert_close(model.layers["gru"](sequences()), layer(sequences()))
    assert [assumption.given for assumption in model.assumptions] == [True] * 3
    with pytest.raises(interop.InteropError, match=r"go_backwards is 'no'.*True, False"):
        interop.load(path, values={"go_backwards": "no"}, assume_defaults=True)


@pytest.mark.parametrize(
    ("version", "gate"),
    [("2.2.4", "hard_sigmoid"), ("2.1.6-tf", "hard_sigmoid"), ("2.3.1", "sigmoid")],
)
def test_the_default_gate_is_that_of_the_writer(version, gate, tmp_path):
    keras = keras_of("tf_keras")
    chain(keras, keras.layers.LSTM(2, name="lstm")).save_weights(tmp_path / "w.h5")
    with h5py.File(tmp_path / "w.h5", "r+") as file:
        file.attrs["keras_version"] = np.bytes_(version)
    found = read(tmp_path / "w.h5", Hints(assume_defaults=True))
    assert found.layers["lstm"].cell.gate_fn.removesuffix("_keras2") == gate


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers_match_the_conversion_of_keras(kind, tmp_path):
    keras, tf = keras_of("tf_keras"), pytest.importorskip("tensorflow")
    cudnn, plain = getattr(tf.compat.v1.keras.layers, f"CuDNN{kind}"), getattr(keras.layers, kind)
    source, twin = (
        chain(keras, keras.layers.Bidirectional(layer(5, return_sequences=True), name="both"))
        for layer in (cudnn, plain)
    )
    source.save_weights(tmp_path / "w.h5")
    twin.load_weights(tmp_path / "w.h5")
    expected = twin(sequences())
    assert_close(interop.load(save(source, tmp_path / "model.h5"))(sequences()), expected)
    assert_close(interop.from_keras(source)(sequences()), expected)
    # cuDNN fixes the activations, so only the merge is left open.
    alone = interop.load(tmp_path / "w.h5", values={"merge_mode": "concat"})
    assert_close(alone.layers["both"](sequences()), expected)


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5", "checkpoint"])
def test_a_cell_with_further_weights_is_not_taken_for_a_plain_one(name, tmp_path):
    keras = keras_of("tf_keras")

    class PeepholeCell(keras.layers.LSTMCell):
        def build(self, shape):
            super().build(shape)
            self.peephole = self.add_weight("peephole", (self.units,))

    plain = keras.layers.SimpleRNN(4, return_sequences=True)
    chain(keras, plain, keras.layers.RNN(PeepholeCell(2))).save_weights(tmp_path / name)
    found = read(tmp_path / name, Hints(assume_defaults=True))
    assert len(found.layers) == 1
    assert ["custom cell" in reason for reason in found.refused.values()] == [True]
    assert len(found.tensors) == 4


def test_keras3_json_leaves_the_release_open_only_where_masks_depend_on_it(tmp_path):
    keras = keras_of("keras")
    layers = [keras.layers.Masking(), keras.layers.GRU(2, return_sequences=True)]
    weights, architecture = save_apart(chain(keras, *layers), tmp_path, "w.weights.h5")
    config = json.loads(architecture.read_text())

    def hands_mask_on(**options):
        architecture.write_text(json.dumps(config))
        found = read(weights, Hints(architecture=architecture, **options))
        return found.graph.nodes[-1].operation.keeps_mask

    assert not hands_mask_on()
    config["config"]["build_input_shape"] = [None, STEPS, FEATURES]  # As before 3.16.
    assert hands_mask_on()
    del config["config"]["layers"][0]  # Never built, so nothing shows the release.
    with pytest.raises(interop.UnrecordedError, match="keras_version"):
        hands_mask_on()
    assert not hands_mask_on(values={"keras_version": "3.16.0"})


def test_hard_sigmoid_is_ambiguous_between_keras2_weights_and_a_keras3_architecture(tmp_path):
    old, new = (
        chain(keras, keras.layers.LSTM(2, recurrent_activation="hard_sigmoid", name="lstm"))
        for keras in map(keras_of, PACKAGES)
    )
    weights, architecture = save_apart(old, tmp_path, "w.h5")
    architecture.write_text(new.to_json())
    with pytest.raises(interop.UnrecordedError, match="hard_sigmoid_keras2"):
        read(weights, Hints(architecture=architecture))
    found = read(weights, Hints(architecture=architecture, assume_defaults=True))
    assert found.layers["lstm"].cell.gate_fn == "hard_sigmoid_keras2"


def test_architecture_as_people_save_it(tmp_path):
    keras = keras_of("tf_keras")
    source = chain(keras, keras.layers.Dropout(0.1), keras.layers.GRU(5, name="saved"))
    weights, architecture = save_apart(source, tmp_path, "w.h5")
    expected = repr(read(weights, Hints(architecture=architecture)).layers["saved"])
    config = json.loads(architecture.read_text().replace("saved", "renamed"))
    del config["config"]["layers"][1]
    for encoding in ("utf-8-sig", "utf-16"):
        architecture.write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
        assert repr(read(weights, Hints(architecture=architecture)).layers["renamed"]) == expected


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5", "checkpoint"])
def test_architecture_of_another_model_is_refused(name, tmp_path):
    keras = keras_of("tf_keras")
    layers = keras.layers
    weights, architecture = save_apart(chain(keras, layers.GRU(4)), tmp_path, name)
    others = [[layers.GRU(5)], [layers.LSTM(3)], [layers.GRU(4, reset_after=False)]]
    others += [[layers.GRU(4), layers.Dense(2)], [layers.GRU(4, use_bias=False)]]
    for other in others:
        architecture.write_text(keras.Sequential(other).to_json())
        with pytest.raises(interop.InteropError, match="does not fit the weights"):
            read(weights, Hints(architecture=architecture))
