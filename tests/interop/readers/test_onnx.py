"""ONNX nodes against onnxruntime."""

import numpy as np
import pytest

import interop
from interop._errors import InteropError, UnsupportedError
from interop._load import read
from tests.interop.readers._comparing import BATCH, FEATURES, INPUTS, LENGTHS, STEPS, random, run
from tests.support import assert_close

onnx = pytest.importorskip("onnx")
helper = onnx.helper
HIDDEN = 6


def graph_of(op, *, direction="forward", optional="B", **attributes):
    """One node with stored weights, lengths and initial states, and the carry that those are."""
    count, rows = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * HIDDEN
    shapes = {"W": (count, rows, FEATURES), "R": (count, rows, HIDDEN)}
    shapes |= {name: (count, {"B": 2 * rows, "P": 3 * HIDDEN}[name]) for name in optional}
    states = ["c", "h"] if op == "LSTM" else ["h"]
    shapes |= dict.fromkeys(states, (count, BATCH, HIDDEN))
    arrays = {name: random(*shape, seed=ord(name)) for name, shape in shapes.items()}
    arrays |= {"lengths": LENGTHS, "other": random(2)}
    slots = ["W", "R", "B", "lengths", "h", *(["c", "P"] if op == "LSTM" else [])]
    inputs = ["X", *(name if name in arrays else "" for name in slots)]
    outputs = ["Y", *(f"Y_{state}" for state in states[::-1])]
    node = helper.make_node(
        op, inputs, outputs, "layer", hidden_size=HIDDEN, direction=direction, **attributes
    )
    graph = helper.make_graph(
        [node],
        "graph",
        [helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return graph, [arrays[state][at] for at in range(count) for state in states]


def save(graph, path, **options):
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])
    onnx.save_model(model, path, **options)
    return path


def assert_same_function(path, carry):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    outputs, *states = session.run(None, {"X": INPUTS.swapaxes(0, 1)})
    final = [state[at] for at in range(outputs.shape[1]) for state in states[::-1]]
    outputs = outputs.transpose(2, 0, 1, 3).reshape(BATCH, STEPS, -1)
    model = interop.load(path)
    (layer,) = model.layers.values()
    assert_close(run(layer, INPUTS, LENGTHS, carry), (final, outputs))
    return model


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"direction": "bidirectional", "optional": "BP"}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "Softsign"],
                "activation_alpha": [1 / 6],
                "activation_beta": [0.5],
            },
        ),
        ("GRU", {"direction": "reverse"}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "optional": ""}),
        ("RNN", {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
    ],
)
def test_nodes(tmp_path, op, options):
    graph, carry = graph_of(op, **options)
    (tmp_path / "model.bin.meta").write_text("guid: 1")  # As Unity leaves; no TensorFlow graph.
    model = assert_same_function(save(graph, tmp_path / "model.bin"), carry)
    assert {"other", "h"} <= set(model.tensors) <= {"other", "h", "c", "lengths"}
    assert "initial_carry" in model.notes[0]


def test_weights_rearranged_outside_the_branch_that_holds_the_node(tmp_path):
    graph, carry = graph_of("GRU")
    node, kernel = graph.node.pop(), onnx.numpy_helper.to_array(graph.initializer.pop(0))[0]
    stored = {
        "raw": np.roll(kernel, HIDDEN, 0).T,
        "zero": [0],
        "sizes": [HIDDEN, 2 * HIDDEN],
        "yes": True,
    }
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(v), k) for k, v in stored.items()
    )
    names = list(node.output)
    node.output[:] = [f"inner_{name}" for name in names]
    typed = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in node.output]
    copies = [helper.make_node("Identity", ["X"], [name]) for name in node.output]
    branches = {"then_branch": [node], "else_branch": copies}
    graph.node.extend(
        [
            helper.make_node("Transpose", ["raw"], ["rows"]),
            helper.make_node("Split", ["rows", "sizes"], ["last", "first"]),
            helper.make_node("Concat", ["first", "last"], ["ordered"], axis=0),
            helper.make_node("Unsqueeze", ["ordered", "zero"], ["W"]),
            helper.make_node(
                "If",
                ["yes"],
                names,
                **{k: helper.make_graph(v, k, [], typed) for k, v in branches.items()},
            ),
        ]
    )
    assert "raw" not in assert_same_function(save(graph, tmp_path / "model.onnx"), carry).tensors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 3.0}, "clip bounds"),
        ({"input_forget": 1}, "input_forget"),
        ({"activations": ["Sigmoid", "Relu", "Tanh"]}, "one activation for both"),
        (
            {"activations": ["Sigmoid", "LeakyRelu", "LeakyRelu"]},
            r"'leakyrelu' with values \[0.01\]",
        ),
        ({"domain": "com.microsoft"}, "not a standard ONNX operator"),
    ],
)
def test_what_cannot_be_expressed(tmp_path, options, message):
    with pytest.raises(UnsupportedError, match=f"'layer'.*{message}"):
        read(save(graph_of("LSTM", **options)[0], tmp_path / "model.onnx"))


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    graph, carry = graph_of("GRU")
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 100}
    return save(graph, tmp_path / "model" / "model.onnx", **options), carry


def test_external_data(external):
    path, carry = external
    assert_same_function(path, carry)
    path.with_name("weights").write_bytes(bytes(9))
    with pytest.raises(InteropError, match="truncated"):
        read(path)
    path.with_name("weights").unlink()
    with pytest.raises(InteropError, match="weights does not exist"):
        read(path)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_followed(tmp_path, external, how):
    path, _ = external
    outside = path.with_name("weights").rename(tmp_path / "weights")
    path.with_name("weights").symlink_to(outside)
    model = onnx.load_model(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = {"relative": "../weights", "absolute": str(outside), "link": "weights"}[
                how
            ]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InteropError, match="outside its own folder"):
        read(path)


def test_local_functions(tmp_path):
    graph, carry = graph_of("GRU")
    node = graph.node.pop()
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("local", 1)]
    function = helper.make_function("local", "Body", node.input, node.output, [node], opsets)
    graph.node.append(helper.make_node("Body", node.input, node.output, domain="local"))
    model = helper.make_model(graph, ir_version=8, opset_imports=opsets, functions=[function])
    onnx.save_model(model, path := tmp_path / "model.onnx")
    assert_same_function(path, carry)
    model.functions[0].node.extend(graph.node)
    onnx.save_model(model, path)
    with pytest.raises(InteropError, match="nested calls"):
        read(path)


def test_the_limit_on_operations_holds_without_functions(tmp_path, monkeypatch):
    monkeypatch.setattr("interop._limits.MAX_OPERATIONS", 0)
    with pytest.raises(InteropError, match="more than 0 operations"):
        read(save(graph_of("GRU")[0], tmp_path / "model.onnx"))


def test_damaged_and_oversized_models(tmp_path):
    graph, _ = graph_of("GRU")
    path = save(graph, tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InteropError, match="truncated"):
        read(path)
    graph.initializer[0].dims[:] = [1, 1 << 20, 1 << 20]
    with pytest.raises(InteropError, match="the limit is"):
        read(save(graph, path))
    del graph.initializer[0]
    with pytest.raises(UnsupportedError, match="'W', which is an input of the model"):
        read(save(graph, path))
