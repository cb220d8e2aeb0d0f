"""verify passes what is right, fails each planted fault, and says what it left out."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest

import interop
import jaxrnn
from interop.verification import compare, record
from tests.interop.export.modules import gru, randomised, simple, stack
from tests.interop.keras import helpers


def swap_gates(model):
    cell = model.layers["lstm"].cell
    for parameter in (cell.kernel, cell.recurrent_kernel, cell.bias):
        i, f, g, o = np.split(np.asarray(parameter[...]), 4, axis=-1)
        parameter[...] = np.concatenate([f, i, g, o], axis=-1)


def other_hard_sigmoid(model):
    model.layers["lstm"].cell.gate_fn = "hard_sigmoid_keras3"


def other_reset_placement(model):
    model.layers["both"].forward_rnn.cell.reset_after = False


def swap_directions(model):
    layer = model.layers["both"]
    layer.forward_rnn, layer.backward_rnn = layer.backward_rnn, layer.forward_rnn


def wrong_head(model):
    model.operations["head"].bias[...] += 0.01


@pytest.fixture(scope="module")
def keras_file(tmp_path_factory):
    keras = helpers.keras_of("tf_keras")
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((None,)),
            layers.Embedding(11, 3, mask_zero=True),
            layers.LSTM(5, recurrent_activation="hard_sigmoid", return_sequences=True, name="lstm"),
            layers.Bidirectional(layers.GRU(4), name="both"),
            layers.Dense(2, name="head"),
        ]
    )
    path = helpers.save(helpers.randomised(model), tmp_path_factory.mktemp("keras") / "model.h5")
    return path, record(path)


def test_a_faithful_model_passes_and_the_report_says_what_ran(keras_file):
    path, recording = keras_file
    report = compare(recording, interop.load(path))
    assert report and report.largest_error < 1e-5 and not report.not_compared
    assert [one.layer for one in report.comparisons] == ["lstm", "both", None]
    assert "ragged rows from a non-zero carry" in str(report) and "padded inputs" in str(report)
    assert "jaxrnn" not in str(report)


@pytest.mark.parametrize(
    ("plant", "wrong"),
    [
        (swap_gates, ["lstm", None]),
        (other_hard_sigmoid, ["lstm", None]),
        (other_reset_placement, ["both", None]),
        (swap_directions, ["both", None]),
        (wrong_head, [None]),
    ],
)
def test_a_planted_fault_fails_and_is_located(keras_file, plant, wrong):
    path, recording = keras_file
    plant(model := interop.load(path))
    report = compare(recording, model)
    assert not report and [one.layer for one in report.failures] == wrong


def test_a_converted_file_as_the_source_is_compared_whole(tmp_path):
    keras = helpers.keras_of("tf_keras")
    source = helpers.chain(keras, keras.layers.SimpleRNN(2), keras.layers.Dense(2, name="head"))
    jaxrnn.save(model := interop.from_keras(source), path := tmp_path / "model.safetensors")
    recording = record(path)
    assert (report := compare(recording, model)) and not report.not_compared
    wrong_head(model)
    assert [one.layer for one in compare(recording, model).failures] == [None]


def test_layers_that_an_export_renamed_and_reordered_are_paired(keras_file):
    path, recording = keras_file
    layers = interop.load(path).layers
    renamed = {f"tower/{name}": one for name, one in recording.layers.items()}
    outline = replace(
        recording.outline, layers={f"tower/{n}": one for n, one in recording.outline.layers.items()}
    )
    exported = {f"tower_{name}": layers[name] for name in ("both", "lstm")}
    assert compare(replace(recording, outline=outline, layers=renamed), exported)


def test_another_model_fails_and_one_layer_can_be_compared_alone(keras_file):
    path, recording = keras_file
    assert compare(recording, jaxrnn.RNN(gru(2))).largest_error == np.inf
    report = compare(recording, interop.load(path).layers["both"], layer="both")
    assert report and report.not_compared == ("Everything but 'both'.",)


def test_a_fault_in_the_reader_shows_even_without_an_architecture(tmp_path, monkeypatch):
    keras = helpers.keras_of("keras")
    layer = keras.layers.GRU(5, go_backwards=True)
    model = helpers.chain(keras, layer)
    model.save_weights(path := tmp_path / "model.weights.h5")
    options = {"assume_defaults": True, "values": {"go_backwards": True}}
    report = interop.verify(path, **options)
    assert report and "take on trust" in str(report)
    monkeypatch.setitem(interop._gates.GATE_ORDERS["keras"], "gru", "rzn")
    assert not interop.verify(path, **options)


@pytest.mark.parametrize("hidden", [False, True])
def test_code_in_the_file_is_never_run(hidden, tmp_path):
    keras, marker = helpers.keras_of("tf_keras"), tmp_path / "ran"
    touch = keras.layers.Lambda(
        lambda x, path: (open(path, "w").close(), x)[1],  # noqa: PTH123
        arguments={"path": str(marker)},
    )
    x = keras.Input((4, 3))
    y = keras.layers.SimpleRNN(5, name="rnn")(x)
    model = helpers.randomised(keras.Model(x, y if hidden else touch(y)))
    path = helpers.save(model, tmp_path / "model.h5")
    if hidden:  # A layer that nothing calls, so that the rest of the model can run.
        with h5py.File(path, "r+") as file:
            config = json.loads(file.attrs["model_config"])
            entry = {"class_name": "Lambda", "config": touch.get_config(), "inbound_nodes": []}
            config["config"]["layers"].append(entry | {"name": touch.name})
            file.attrs["model_config"] = json.dumps(config)
    marker.unlink(missing_ok=True)
    report = interop.verify(path)
    assert not marker.exists()
    assert report and [one.layer for one in report.comparisons] == ["rnn"]
    assert "The whole model" in report.not_compared[0] and "code" in report.not_compared[0]


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("has_graph", [True, False])
def test_a_lost_forget_bias_fails(has_graph, tmp_path):
    v1 = pytest.importorskip("tensorflow").compat.v1
    with v1.Graph().as_default(), v1.Session() as session:
        inputs, cell = v1.placeholder("float32", (None, None, 3)), v1.nn.rnn_cell.BasicLSTMCell(5)
        v1.identity(v1.nn.dynamic_rnn(cell, inputs, dtype="float32")[0])
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver().save(session, str(tmp_path / "model"), write_meta_graph=has_graph)
    recording, model = (
        record(prefix, assume_defaults=True),
        interop.load(prefix, assume_defaults=True),
    )
    report = compare(recording, model)
    assert report and ("file's graph" if has_graph else "file's arrays") in str(report)
    bias = model.layers["rnn"].cell.bias
    bias[...] = bias[...].at[5:10].add(-1.0)
    assert not compare(recording, model)


def test_a_state_dict_runs_in_pytorch(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    network = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True)})
    torch.save({"model": network.state_dict()}, path := tmp_path / "model.pt")
    assert "PyTorch" in interop.verify(path).comparisons[0].reference and interop.verify(path)
    monkeypatch.setitem(interop._gates.GATE_ORDERS["cudnn"], "lstm", "igfo")
    assert not interop.verify(path)


def test_an_onnx_node_runs_in_onnx_runtime(tmp_path, monkeypatch):
    onnx, rng = pytest.importorskip("onnx"), np.random.default_rng(0)
    pytest.importorskip("onnxruntime")
    helper, shapes = onnx.helper, {"W": (2, 20, 3), "R": (2, 20, 5), "B": (2, 40)}
    weights = [
        onnx.numpy_helper.from_array(rng.normal(0, 0.5, s).astype("f4"), n)
        for n, s in shapes.items()
    ]
    node = helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=5, direction="bidirectional")
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph([node], "graph", x, y, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)]),
        path := tmp_path / "a.onnx",
    )
    assert interop.verify(path)
    monkeypatch.setitem(interop._gates.GATE_ORDERS["onnx"], "lstm", "ifgo")
    assert not interop.verify(path)


def test_an_export_that_splits_a_stack_is_compared_as_a_whole(tmp_path):
    helpers.keras_of("keras")
    module = randomised(stack(simple(), simple(5, 4)))
    jaxrnn.save(module, source := tmp_path / "source.safetensors")
    recording, converted = record(source), interop.from_keras(interop.to_keras(module))
    assert compare(recording, converted)
    converted.layers["rnn"].cell.bias[...] += 0.1
    assert not compare(recording, converted)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_keras_3_runs_the_whole_model(name, tmp_path):
    keras = helpers.keras_of("keras")
    x = keras.Input((4, 3))
    y = keras.layers.Dense(2)(keras.layers.SimpleRNN(5)(x))
    report = interop.verify(helpers.save(helpers.randomised(keras.Model(x, y)), tmp_path / name))
    assert report and report.comparisons[-1].layer is None and not report.not_compared


def test_a_model_that_gives_nan_in_keras_is_not_called_a_mismatch(tmp_path):
    keras = helpers.keras_of("tf_keras")
    layers = keras.layers.SimpleRNN(2), keras.layers.Dense(1)
    source = keras.Sequential([keras.Input((4, 3)), *layers])
    layers[1].bias.assign([np.nan])
    report = interop.verify(helpers.save(source, tmp_path / "model.h5"))
    assert report.ok and "no finite outputs" in report.not_compared[0]


def test_a_saved_model_of_recurrent_layers_alone_is_compared_whole(tmp_path):
    keras = helpers.keras_of("tf_keras")
    source = helpers.chain(keras, keras.layers.SimpleRNN(2))
    report = interop.verify(helpers.save(source, tmp_path / "saved", save_traces=False))
    assert report.ok and not report.not_compared
