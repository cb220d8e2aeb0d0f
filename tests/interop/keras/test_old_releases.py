"""Layouts and rules of releases that no longer run, from files made after their source."""

import json
import zipfile

import h5py
import numpy as np
import pytest

import interop
from interop._hints import Hints
from interop._load import read
from tests.interop.h5_files import write_layers
from tests.interop.keras.helpers import (
    FEATURES,
    STEPS,
    VALID,
    assert_reads_as,
    chain,
    keras_of,
    randomised,
    run_jitted,
    save,
    sequences,
    vectors,
)
from tests.support import assert_close


def write_keras1(path, config, layers):
    version = {} if config is None else {"keras_version": "1.2.2"}
    return write_layers(path, layers, config, **version)


def by_gate(layer, fused, stored):
    """Keras 1's array for each gate, from the three of a modern layer."""
    blocks = [np.split(array, len(fused), -1) for array in layer.get_weights()]
    return {
        f"{layer.name}_{letter}_{gate}": block[fused.index(gate)]
        for gate in stored
        for letter, block in zip("WUb", blocks, strict=True)
    }


def test_keras1_branches_gates_and_convolutions(tmp_path):
    keras = keras_of("tf_keras")
    layers, old = keras.layers, {"recurrent_activation": "hard_sigmoid", "return_sequences": True}
    lstm, gru = (
        layers.LSTM(5, name="lstm", **old),
        layers.GRU(2, reset_after=False, name="gru", **old),
    )
    conv, inputs = layers.Conv1D(4, 2), [keras.Input((STEPS, FEATURES)) for _ in range(2)]
    twin = keras.Model(inputs, conv(layers.concatenate([lstm(inputs[0]), gru(inputs[1])])))
    kernel, bias = randomised(twin).layers[-1].get_weights()

    def branch(class_name, units):
        options = {"output_dim": units, "activation": "tanh", "inner_activation": "hard_sigmoid"}
        options |= {"consume_less": "cpu", "dropout_W": 0.1, "dropout_U": 0.0, "inner_init": "x"}
        options |= {"batch_input_shape": [None, STEPS, FEATURES], "return_sequences": True}
        entry = {"class_name": class_name, "config": {"name": class_name.lower(), **options}}
        return {"class_name": "Sequential", "config": [entry]}

    merge = {"name": "merge", "mode": "concat", "concat_axis": -1}
    convolution = {"name": "conv", "nb_filter": 4, "filter_length": 2, "subsample_length": 1}
    convolution |= {"border_mode": "valid", "activation": "linear", "bias": True, "init": "x"}
    config = [
        {
            "class_name": "Merge",
            "config": merge | {"layers": [branch("LSTM", 5), branch("GRU", 2)]},
        },
        {"class_name": "Convolution1D", "config": convolution},
    ]
    weights = {
        "lstm": by_gate(lstm, "ifco", "icfo"),
        "gru": by_gate(gru, "zrh", "zrh"),
        "merge": {},
        "conv": {"conv_W": kernel[::-1, None], "conv_b": bias},
    }
    path = write_keras1(tmp_path / "m.h5", {"class_name": "Sequential", "config": config}, weights)
    with pytest.raises(interop.UnrecordedError, match=r"conv\.backend"):
        interop.load(path)
    given = [sequences(), sequences(1)]
    assert_close(run_jitted(interop.load(path, values={"backend": "theano"}), given), twin(given))

    alone = read(write_keras1(tmp_path / "w.h5", None, weights), Hints(assume_defaults=True))
    whole = read(path, Hints(assume_defaults=True))
    assert [repr(one.cell) for one in alone.layers.values()] == [
        repr(whole.layers[name].cell.cell) for name in ("lstm", "gru")
    ]


def test_multi_backend_keras_repeats_the_state_at_masked_steps(tmp_path):
    keras = keras_of("tf_keras")
    x, starts = keras.Input((STEPS, FEATURES)), [keras.Input((5,)), keras.Input((5,))]
    both = keras.layers.Bidirectional(keras.layers.SimpleRNN(5, return_sequences=True))
    source = keras.Model([x, *starts], both(keras.layers.Masking()(x), initial_state=starts))
    with h5py.File(save(randomised(source), tmp_path / "model.h5"), "r+") as file:
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = "2.2.4"
    inputs = [sequences(), vectors(5), vectors(5, 1)]
    expected = np.zeros((*VALID.shape, 2, 5))
    for side, layer in enumerate((both.forward_layer, both.backward_layer)):
        (kernel, recurrent, bias), h = layer.get_weights(), inputs[1 + side]
        for t in range(STEPS)[:: -1 if side else 1]:
            new = np.tanh(inputs[0][:, t] @ kernel + h @ recurrent + bias)
            expected[:, t, side] = h = np.where(VALID[:, t, None], new, h)
    actual = run_jitted(interop.load(tmp_path / "model.h5"), inputs)
    assert_close(actual, expected.reshape(*VALID.shape, 10))


def simple_keras1(name, activation="tanh"):
    """The config and the weights of a model with one SimpleRNN."""
    options = {"name": name, "output_dim": 5, "activation": activation}
    options |= {"batch_input_shape": [None, STEPS, FEATURES]}
    rng, shapes = np.random.default_rng(len(name)), {"W": (FEATURES, 5), "U": (5, 5), "b": (5,)}
    weights = {f"{name}_{w}": rng.normal(0, 0.5, shape).astype("f4") for w, shape in shapes.items()}
    layers = [{"class_name": "SimpleRNN", "config": options}]
    return {"class_name": "Sequential", "config": layers}, {name: weights}


def test_keras1_merges_by_a_dot_product(tmp_path):
    (left, weights), (right, others) = simple_keras1("left"), simple_keras1("right")
    merge = {"name": "merge", "mode": "dot", "dot_axes": [1, 1], "layers": [left, right]}
    config = {"class_name": "Sequential", "config": [{"class_name": "Merge", "config": merge}]}
    model = interop.load(write_keras1(tmp_path / "m.h5", config, weights | others))
    a, b = (layer(sequences())[:, -1] for layer in map(model.layers.get, ("left", "right")))
    assert_close(model(sequences(), sequences()), (a * b).sum(-1, keepdims=True))


@pytest.mark.parametrize("name", ["gelu", "leaky_relu"])
def test_an_activation_that_the_writer_lacked_is_not_taken_for_todays(name, tmp_path):
    path = write_keras1(tmp_path / "m.h5", *simple_keras1("rnn", name))
    with pytest.raises(interop.UnrecordedError, match=f"standard_{name}"):
        read(path)
    with pytest.raises(interop.UnsupportedError, match="custom function"):
        read(path, Hints(values={f"standard_{name}": False}))
    found = read(path, Hints(values={f"standard_{name}": True}))
    assert found.layers["rnn"].cell.activation_fn == name


def repacked(archive, path, version, rename=lambda key: key):
    """A copy of a .keras file with another release's number and paths."""
    folder = path.with_suffix("")
    with zipfile.ZipFile(archive) as original:
        original.extractall(folder)
    (folder / "metadata.json").write_text(json.dumps({"keras_version": version}))
    with h5py.File(folder / "model.weights.h5") as file:
        keys = []
        file.visit(keys.append)
        arrays = {key: file[key][()] for key in keys if isinstance(file[key], h5py.Dataset)}
    with h5py.File(folder / "model.weights.h5", "w") as file:
        file.update({rename(key): array for key, array in arrays.items()})
    return folder


def stacked(keras):
    sequence = {"return_sequences": True}
    layers = [keras.layers.SimpleRNN(5, **sequence), keras.layers.SimpleRNN(5, **sequence)]
    return chain(keras, keras.layers.Masking(), *layers)


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.replace("/", "\\", 3),
        lambda key: key.replace("layers", "_layer_checkpoint_dependencies").replace("n_1", "n_2"),
    ],
    ids=["Windows", "Keras 2.13"],
)
def test_other_paths_in_the_archive(rename, tmp_path):
    archive = save(stacked(keras_of("tf_keras")), tmp_path / "model.keras")
    assert_reads_as(read(archive), repacked(archive, tmp_path / "other", "2.13.1", rename))


def test_earlier_keras3_hands_the_mask_from_one_recurrent_layer_to_the_next(tmp_path):
    source = stacked(keras_of("keras"))
    model = interop.load(repacked(save(source, tmp_path / "m.keras"), tmp_path / "old", "3.8.0"))
    expected = sequences()
    for layer in source.layers[1:]:
        expected = layer(expected, mask=VALID)
    assert_close(run_jitted(model, sequences()), expected)


def test_earlier_keras3_leaves_out_the_names_of_operations_with_options(tmp_path):
    keras = keras_of("keras")
    x = keras.Input((STEPS, FEATURES))
    source = keras.Model(x, keras.layers.SimpleRNN(2)(x, mask=keras.ops.any(x > 0, axis=-1)))
    with h5py.File(save(randomised(source), tmp_path / "model.h5"), "r+") as file:
        config = json.loads(file.attrs["model_config"])
        (entry,) = (one for one in config["config"]["layers"] if one["class_name"] == "Any")
        entry["config"] = {"axis": -1, "keepdims": False}
        file.attrs["model_config"] = json.dumps(config)
    assert_close(run_jitted(interop.load(tmp_path / "model.h5"), sequences()), source(sequences()))
