"""TF1 checkpoints without a graph: read by name, with whatever the names leave open asked for."""

import pytest

import interop
from interop._errors import InteropError, UnrecordedError, UnsupportedError
from interop._hints import Hints
from interop._load import read
from tests.interop.readers._comparing import FEATURES, random
from tests.interop.readers.tensorflow import _cells
from tests.interop.readers.tensorflow._writing import (
    bidirectional,
    cells,
    dynamic,
    save_arrays,
    stacked_bidirectional,
    tf,
    v1,
    write,
)

DEFAULTS = {"assume_defaults": True}


def full_lstm():
    options = {"num_proj": 2, "proj_clip": 0.4, "num_unit_shards": 2, "num_proj_shards": 2}
    return cells.LSTMCell(6, True, 0.8, forget_bias=0.5, activation=tf.nn.relu, **options)


FULL_LSTM = {"forget_bias": 0.5, "activation": "relu", "cell_clip": 0.8, "proj_clip": 0.4}


def cudnn_stack():
    return cells.MultiRNNCell([_cells.cudnn_compatible_lstm(6) for _ in range(2)])


def repeated():
    return cells.MultiRNNCell([cells.ResidualWrapper(cells.GRUCell(FEATURES))] * 2)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (dynamic(full_lstm), {"values": FULL_LSTM}),
        (dynamic(cudnn_stack), {}),
        (stacked_bidirectional(lambda: _cells.cudnn_compatible_gru(6)), {}),
        (
            bidirectional(lambda: cells.MultiRNNCell([cells.GRUCell(6), cells.BasicRNNCell(2)])),
            DEFAULTS,
        ),
        (bidirectional(lambda: _cells.block_gru(6), shared=True), DEFAULTS),
        (dynamic(repeated), {"values": {"rnn.num_layers": 2, "residual": True}, **DEFAULTS}),
        (_cells.fused_lstm(tf.raw_ops.BlockLSTM, 6, cell_clip=-1), DEFAULTS),
    ],
    ids=["lstm", "cudnn lstm", "cudnn gru", "towers", "shared", "repeated", "fused"],
)
def test_cells_by_name(tmp_path, build, options):
    assert not write(tmp_path, build, form="variables").load(**options).tensors


def test_a_stack_of_more_than_ten_with_and_without_its_graph(tmp_path):
    def deep():
        return cells.MultiRNNCell([cells.BasicRNNCell(FEATURES) for _ in range(12)])

    written = write(tmp_path, dynamic(deep, lengths=False))
    graph = (tmp_path / "model.meta").rename(tmp_path / "graph")
    assert not written.load(architecture=graph).assumptions
    written.load(assume_defaults=True)


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    return write(tmp_path_factory.mktemp("lstm"), dynamic(full_lstm), form="variables", train=True)


def test_nothing_is_guessed(lstm):
    with pytest.raises(UnrecordedError) as refusal:
        read(lstm.path)
    assert all(f"rnn.{option}" in str(refusal.value) for option in FULL_LSTM)
    found = read(lstm.path, Hints(values={"forget_bias": 0}, assume_defaults=True))
    assert {(item.option, item.value, item.given) for item in found.assumptions} == {
        ("forget_bias", 0, True),
        ("activation", "tanh", False),
        ("cell_clip", None, False),
        ("proj_clip", None, False),
    }
    assert "rnn/lstm_cell/kernel/Adam" in found.skipped


@pytest.mark.parametrize(
    "values", [{"forget_bias": "one"}, {"cell_clip": -1}, {"activation": "hard_sigmoid"}]
)
def test_bad_values(lstm, values):
    with pytest.raises(InteropError, match=rf"rnn\.{next(iter(values))} is .* Pass"):
        read(lstm.path, Hints(values=values, assume_defaults=True))


def renamed(arrays, renames):
    for new_name, old_name in renames.items():
        arrays = {name.replace(new_name, old_name): array for name, array in arrays.items()}
    return arrays


def test_names_of_tensorflow_0(tmp_path, lstm):
    old = {
        "kernel/part_": "W_",
        "projection/W_": "W_P_",
        "bias": "B",
        "rnn/lstm_cell": "RNN/LSTMCell",
    }
    old |= {f"w_{gate}_diag": f"W_{gate.upper()}_diag" for gate in "ifo"}
    arrays = renamed(lstm.variables, old)
    model = interop.load(save_arrays(tmp_path / "old", arrays), values=FULL_LSTM)
    lstm.check(model.layers["RNN"])


def test_other_old_names(tmp_path):
    def stack():
        return cells.MultiRNNCell([cells.GRUCell(6), cells.BasicLSTMCell(2)])

    written = write(tmp_path, bidirectional(stack), form="variables")
    generations = {
        "bidirectional_rnn": {"kernel": "weights", "bias": "biases"},
        "BiRNN": {
            "bidirectional_rnn/fw": "BiRNN_FW",
            "bidirectional_rnn/bw": "BiRNN_BW",
            "multi_rnn_cell/cell_": "MultiRNNCell/Cell",
            "gru_cell/gates": "GRUCell/Gates",
            "gru_cell/candidate": "GRUCell/Candidate",
            "basic_lstm_cell": "BasicLSTMCell",
            "kernel": "Linear/Matrix",
            "bias": "Linear/Bias",
        },
    }
    for layer, renames in generations.items():
        arrays = renamed(written.variables, renames)
        model = interop.load(save_arrays(tmp_path / layer, arrays), assume_defaults=True)
        written.check(model.layers[layer])


def basic(scope):
    return {f"{scope}/kernel": random(10, 24), f"{scope}/bias": random(24)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (basic("rnn/lstm_cell") | {"rnn/lstm_cell/input/gamma": random(6)}, "custom cell"),
        ({"rnn/basic_lstm_cell/kernel": random(10, 24)}, "incomplete"),
        (basic("rnn/layer_norm_basic_lstm_cell"), "not belong to one of TensorFlow's"),
        (basic("rnn/multi_rnn_cell/cell_1/lstm_cell"), r"cells \[1\]"),
        (
            basic("rnn/multi_rnn_cell/cell_0/lstm_cell") | basic("rnn/multi_rnn_cell/cell_1/mine"),
            "unknown cell",
        ),
        (
            basic("rnn/multi_rnn_cell/cell_0/lstm_cell")
            | basic("rnn/multi_rnn_cell/cell_1/lstm_cell"),
            "widths",
        ),
        (basic("bidirectional_rnn/bw/lstm_cell"), "do not pair up"),
        ({"cudnn_lstm/opaque_kernel": random(288)}, "from_cudnn"),
        (basic("rnn/attention_wrapper/lstm_cell"), "inside a wrapper"),
        (basic("rnn/lstm_cell") | basic("rnn/output_projection_wrapper"), "cells_only"),
        (basic("dense"), "has no LSTM"),
    ],
)
def test_refusals(tmp_path, arrays, message):
    with pytest.raises(UnsupportedError, match=message):
        read(save_arrays(tmp_path / "model", arrays), Hints(assume_defaults=True))


def test_a_graph_that_hands_its_weights_to_cudnn(tmp_path):
    def with_cudnn(build):
        def both(feeds):
            state = tf.zeros([2, 3, 6])
            buffer = v1.get_variable("cudnn_lstm/weights", [624])
            tf.raw_ops.CudnnRNN(input=feeds.x, input_h=state, input_c=state, params=buffer)
            return build(feeds)

        return both

    with pytest.raises(UnsupportedError, match="from_cudnn"):
        read(write(tmp_path, with_cudnn(lambda feeds: (feeds.x, ()))).path)

    graph = (tmp_path / "model.meta").rename(tmp_path / "graph")
    written = write(tmp_path, dynamic(cudnn_stack), form="variables")
    assert not written.load(architecture=graph).refused


def test_a_cell_under_another_name(tmp_path):
    written = write(tmp_path, dynamic(lambda: cells.GRUCell(6, name="mine")), form="variables")
    written.load(values={"rnn/mine.class": "GRUCell", "activation": "tanh"})


def test_moving_averages_are_handed_back(tmp_path):
    average = "rnn/basic_lstm_cell/bias/ExponentialMovingAverage"
    prefix = save_arrays(tmp_path / "model", basic("rnn/basic_lstm_cell") | {average: random(24)})
    assert list(read(prefix, Hints(assume_defaults=True)).tensors) == [average]
