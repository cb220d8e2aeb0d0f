"""Layers and options that jaxrnn cannot run are named, and cost nothing else."""

import json

import h5py
import numpy as np
import pytest

import interop
import jaxrnn
from interop._hints import Hints
from interop._load import read
from tests.interop.keras.helpers import (
    FEATURES,
    PACKAGES,
    STEPS,
    keras_of,
    randomised,
    save,
    sequences,
)
from tests.support import assert_close


def scale_layer(keras):
    class Attention(keras.layers.Layer):  # Users often give theirs the name of a built-in layer.
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(shape[-1],))

        def call(self, x):
            return x * self.gain

    return Attention(name="scale")


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_custom_and_lambda_layers_are_named_and_their_tensors_kept(package, name, tmp_path):
    keras = keras_of(package)
    layers, scale = keras.layers, scale_layer(keras)
    gru, head = layers.GRU(5, return_sequences=True, name="gru"), layers.Dense(2, name="head")
    trap = layers.Lambda(lambda x: x * 2, output_shape=lambda shape: shape, name="double")
    inner = keras.Sequential([keras.Input((STEPS, FEATURES)), gru, scale], name="inner")
    source = randomised(keras.Sequential([keras.Input((STEPS, FEATURES)), inner, trap, head]))
    loaded = interop.load(save(source, tmp_path / name))
    jaxrnn.save(loaded, tmp_path / "converted.safetensors")
    for model in (loaded, interop.load(tmp_path / "converted.safetensors")):
        assert_close(model.layers["gru"](sequences()), gru(sequences()))
        tensors = list(model.tensors.items())
        assert [key.split("/")[0] for key, _ in tensors] == ["scale", "head", "head"]
        assert_close([array for _, array in tensors], scale.get_weights() + head.get_weights(), 0)
        with pytest.raises(interop.UnsupportedError, match=r"'scale'.*'double'.*never run"):
            model(sequences())


@pytest.fixture(scope="module")
def plain_file(tmp_path_factory):
    keras = keras_of("tf_keras")
    layers = keras.layers
    source = keras.Sequential(
        [
            layers.Conv1D(4, 1, input_shape=(STEPS, FEATURES), name="conv"),
            layers.BatchNormalization(name="norm"),
            layers.GRU(5, return_sequences=True, name="first"),
            layers.LSTM(2, name="second"),
            layers.Dense(2, name="head"),
        ]
    )
    return save(source, tmp_path_factory.mktemp("plain") / "model.h5")


@pytest.mark.parametrize(
    ("layer", "option", "value"),
    [
        ("conv", "data_format", "channels_first"),
        ("norm", "renorm", True),
        ("head", "activation", "my_own"),
        ("head", "option_of_the_future", 3),
        ("head", "dtype", {"class_name": "DTypePolicy", "config": {"name": "int8_from_float32"}}),
        ("second", "recurrent_activation", "my_own"),
        ("second", "num_constants", 1),
    ],
)
def test_an_option_that_is_not_implemented_is_never_ignored(
    plain_file, layer, option, value, tmp_path
):
    with h5py.File(plain_file) as file:
        config = json.loads(file.attrs["model_config"])
    entry = next(one for one in config["config"]["layers"] if one["config"]["name"] == layer)
    entry["config"][option] = value
    (tmp_path / "model.json").write_text(json.dumps(config))
    found = read(plain_file, Hints(architecture=tmp_path / "model.json", assume_defaults=True))
    (operation,) = found.graph.unrunnable()
    assert operation.name == layer
    assert any(word in operation.options["reason"] for word in (option, "my_own", "int8"))
    assert all(f"{layer}/{name}" in found.tensors for name in operation.weights)
    assert operation.weights
    assert list(found.refused) == ["second"] * (layer == "second")
    assert list(found.layers) == ["first", "second"][: 1 + (layer != "second")]


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [("max", {"axis": 1, "initial": 0}, "initial=0"), ("softmax", {"axis": None}, "no axis")],
)
def test_an_option_of_a_function_is_never_ignored(function, options, reason):
    keras = keras_of("keras")
    x = keras.Input((STEPS, FEATURES))
    y = getattr(keras.ops, function)(keras.layers.SimpleRNN(2)(x), **options)
    with pytest.raises(interop.UnsupportedError, match=reason):
        interop.from_keras(keras.Model(x, y))(sequences())


def test_recurrent_layer_inside_a_custom_one_loads_on_request(tmp_path):
    keras = keras_of("keras")

    class Block(keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.rnn = keras.layers.GRU(5, return_sequences=True)

        def build(self, shape):
            self.rnn.build(shape)

        def call(self, x):
            return x[..., :1] + self.rnn(x)

    block = Block()
    source = keras.Sequential(
        [keras.Input((STEPS, FEATURES)), block, keras.layers.GRU(2, name="g")]
    )
    path = save(randomised(source), tmp_path / "model.keras")
    with pytest.raises(KeyError, match="inside a custom layer"):
        interop.load(path).layers["block/rnn"]
    model = interop.load(path, assume_defaults=True)
    assert_close(model.layers["block/rnn"](sequences()), block.rnn(sequences()))


@pytest.mark.parametrize("package", PACKAGES)
def test_training_objects_do_not_block_a_load(package, tmp_path):
    keras = keras_of(package)

    class Shrink(keras.constraints.Constraint):
        def __call__(self, weight):
            return weight / 2

    def own_loss(target, output):
        return (target - output) ** 2

    rnn = keras.layers.SimpleRNN(2, kernel_constraint=Shrink(), activity_regularizer="l1")
    source = keras.Sequential([keras.Input((STEPS, FEATURES)), rnn])
    source.compile("adam", own_loss)
    source.optimizer.build(source.trainable_variables)
    for name in ("model.h5", "model.keras"):
        found = read(save(source, tmp_path / name))
        assert found.graph.unrunnable() == []
        assert found.tensors == {}
        assert len(found.skipped) >= 6
        np.testing.assert_array_equal(found.layers[rnn.name].cell.kernel, rnn.get_weights()[0])


def test_layers_that_only_feed_a_loss_do_not_stop_the_model(tmp_path):
    keras = keras_of("tf_keras")
    layers, x = keras.layers, keras.Input((STEPS, FEATURES))
    source = keras.Model(x, layers.SimpleRNN(2, name="used")(x))
    side = layers.Dense(2, name="head")(layers.SimpleRNN(5, name="side")(x))
    source.add_loss(keras.losses.mse(side, source.output))
    source.add_metric(layers.Lambda(lambda y: y * 2)(side), name="twice")
    path = save(randomised(source), tmp_path / "model.h5")
    interop.export(interop.load(path), tmp_path / "model.safetensors")
    model = interop.load(tmp_path / "model.safetensors")
    assert_close(model(sequences()), source(sequences()))
    assert set(model.layers) == {"used", "side"}
    assert_close(model.tensors["head/kernel"], source.get_layer("head").get_weights()[0])


def test_functional_subclass_runs_once_its_call_is_vouched_for(tmp_path):
    keras = keras_of("keras")

    class OwnTraining(keras.Model):
        def train_step(self, data):
            return {}

    x = keras.Input((STEPS, FEATURES))
    source = randomised(OwnTraining(x, keras.layers.SimpleRNN(2)(x)))
    path = save(source, tmp_path / "model.keras")
    with pytest.raises(interop.UnsupportedError, match="overrides_call"):
        interop.load(path)(sequences())
    for model in (interop.load(path, values={"overrides_call": False}), interop.from_keras(source)):
        assert_close(model(sequences()), source(sequences()))
