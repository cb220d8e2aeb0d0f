"""Graphs that TensorFlow writes load, with no hints, as the function that TensorFlow computed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import interop
import jaxrnn
from interop._description import Dropout
from interop._hints import Hints
from interop._load import read
from interop.verification._tf1_graph import graph_runners
from tests.interop.readers._comparing import FEATURES, INPUTS, run
from tests.interop.readers.tensorflow import _cells
from tests.interop.readers.tensorflow._writing import (
    bidirectional,
    both_ways,
    cells,
    dynamic,
    stacked_bidirectional,
    static,
    tf,
    v1,
    write,
)
from tests.support import assert_close


def full_lstm(**options):
    return cells.LSTMCell(
        6, use_peepholes=True, cell_clip=0.8, num_proj=2, proj_clip=0.4, forget_bias=0.5, **options
    )


def gru():
    return cells.GRUCell(6)


def mixed_stack():
    residual = cells.ResidualWrapper(cells.DeviceWrapper(cells.GRUCell(FEATURES), "/cpu:0"))
    inner = cells.MultiRNNCell([cells.BasicRNNCell(6), cells.BasicLSTMCell(FEATURES)])
    return cells.MultiRNNCell([residual, cells.ResidualWrapper(inner)])


def static_bidirectional(lengths):
    def build(feeds):
        forward, backward = gru(), cells.BasicLSTMCell(2)
        outputs, *final = v1.nn.static_bidirectional_rnn(
            forward,
            backward,
            feeds.steps(),
            feeds.state(forward),
            feeds.state(backward),
            sequence_length=feeds.lengths() if lengths else None,
        )
        return tf.stack(outputs, 1), final

    return build


def reversed_rnn(realign):
    def build(feeds):
        cell, lengths = gru(), feeds.lengths()
        x = tf.reverse_sequence(tf.transpose(feeds.x, [1, 0, 2]), lengths, 0, 1)
        outputs, final = v1.nn.dynamic_rnn(cell, x, lengths, feeds.state(cell), time_major=True)
        outputs = tf.transpose(outputs, [1, 0, 2])
        return tf.reverse_sequence(outputs, lengths, 1, 0) if realign else outputs, final

    return build


def hand_written_gru():
    """Separate matrices, the state first, and an update gate that weights the candidate."""

    def step(x, h):
        def gate(name, state):
            return state @ v1.get_variable(f"U{name}", [6, 6]) + x @ v1.get_variable(
                f"W{name}", [FEATURES, 6]
            )

        z, r = tf.sigmoid(gate("z", h)), tf.sigmoid(gate("r", h))
        h = (1 - z) * h + z * tf.tanh(gate("n", h * r))
        return h, h

    return _cells.Custom("mine", 6, 6, step)


def case(name, build, **options):
    return pytest.param(build, options, id=name)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        case("simple", dynamic(lambda: cells.BasicRNNCell(6, activation=tf.nn.relu)), train=True),
        case("forget bias 0", dynamic(lambda: cells.BasicLSTMCell(6, forget_bias=0), False)),
        case("full lstm", dynamic(full_lstm), version=2, train=True),
        case("shards", dynamic(lambda: full_lstm(num_unit_shards=3, num_proj_shards=2))),
        case("frozen shards", static(lambda: full_lstm(num_unit_shards=3)), form="frozen"),
        case("frozen while", dynamic(full_lstm), version=2, form="frozen"),
        case("cudnn lstm", dynamic(lambda: _cells.cudnn_compatible_lstm(6)), form="saved_model"),
        case("cudnn gru", dynamic(lambda: _cells.cudnn_compatible_gru(6)), form="frozen"),
        case("block lstm", dynamic(lambda: _cells.block_lstm(6, use_peephole=True, cell_clip=0.7))),
        case(
            "block defaults", dynamic(lambda: _cells.block_lstm(6)), form="saved_model", version=2
        ),
        case("block gru", static(lambda: _cells.block_gru(6))),
        case("fused", _cells.fused_lstm(tf.raw_ops.BlockLSTM, 6, forget_bias=0.5, cell_clip=-1)),
        case("fused v2", _cells.fused_lstm(tf.raw_ops.BlockLSTMV2, 6, cell_clip=0.7)),
        case("other gate order", dynamic(lambda: _cells.lstm_like(6, order="ofij"))),
        case("hand-written gru", dynamic(hand_written_gru)),
        case("wrapped stack", dynamic(mixed_stack), version=2),
        case("unrolled wrapped stack", static(mixed_stack)),
        case("unrolled lengths", static(mixed_stack, True)),
        case("unrolled lengths v2", static(gru, True), version=2),
        case("bidirectional", bidirectional(gru, lengths=False), train=True),
        case("summed", bidirectional(gru, merge=tf.add), version=2),
        case("towers", bidirectional(lambda: cells.MultiRNNCell([gru(), gru()]))),
        case("joined levels", stacked_bidirectional(gru), form="frozen"),
        case("unrolled bidirectional", static_bidirectional(False)),
        case("unrolled bidirectional lengths", static_bidirectional(True)),
        case("reversed", reversed_rnn(False)),
        case("reversed and realigned", reversed_rnn(True)),
    ],
)
def test_graph_loads_and_runs_as_in_tensorflow(tmp_path, build, options):
    written = write(tmp_path, build, **options)
    model = written.load()
    assert not model.assumptions
    assert not model.refused
    written.check_own_graph()


@settings(max_examples=4)
@given(
    activation=st.sampled_from([tf.nn.elu, tf.nn.softsign, tf.nn.leaky_relu, tf.identity]),
    forget_bias=st.sampled_from([0.0, -1.5, 2.0]),
    peepholes=st.booleans(),
    projection=st.sampled_from([None, 2, 6]),
    driver=st.sampled_from([dynamic, static]),
)
def test_lstm_options(tmp_path_factory, activation, forget_bias, peepholes, projection, driver):
    def cell():
        options = {"activation": activation, "forget_bias": forget_bias, "num_proj": projection}
        return cells.LSTMCell(6, peepholes, cell_clip=1.5, **options)

    write(tmp_path_factory.mktemp("lstm"), driver(cell)).load()


@pytest.mark.parametrize("driver", [dynamic, static])
def test_flat_states(tmp_path, driver):
    def cell():
        flat = [cells.BasicLSTMCell(6, state_is_tuple=False), full_lstm(state_is_tuple=False)]
        return cells.MultiRNNCell(flat, state_is_tuple=False)

    written = write(tmp_path, driver(cell))
    written.carry, written.final = (
        np.split(leaves[0], [6, 12, 18], axis=1) for leaves in (written.carry, written.final)
    )
    written.load()
    written.check_own_graph()


def test_shared_cells_stay_shared(tmp_path):
    def stack():
        return cells.MultiRNNCell([cells.GRUCell(FEATURES)] * 2)

    layer = write(tmp_path, bidirectional(stack, shared=True)).load().layers["bidirectional_rnn"]
    used = [*layer.forward_rnn.cell.cells, *layer.backward_rnn.cell.cells]
    assert len(used) == 4
    assert len({id(cell.kernel) for cell in used}) == 1


@pytest.mark.parametrize(
    ("driver", "version", "variational"),
    [(dynamic, 1, False), (dynamic, 2, False), (dynamic, 2, True), (static, 1, False)],
)
def test_dropout_is_read_and_switched_off(tmp_path, driver, version, variational):
    def plain():
        return cells.MultiRNNCell([cells.BasicLSTMCell(6), gru()])

    def wrapped():
        options = {"variational_recurrent": variational, "dtype": tf.float32}
        return cells.MultiRNNCell(
            [
                cells.DropoutWrapper(cell, 0.9, 0.8, 0.75, input_size=size, **options)
                for cell, size in [(cells.BasicLSTMCell(6), FEATURES), (gru(), 6)]
            ]
        )

    expected = write(tmp_path, driver(plain), version=version)
    write(tmp_path, driver(wrapped), version=version)  # The same weights, in the same place.
    expected.load()
    expected.check_own_graph()
    for cell in read(expected.path).layers["rnn"].cell.cells:
        assert isinstance(cell, Dropout)
        assert (cell.input_rate, cell.output_rate, cell.state_rate) == (0.1, 0.2, 0.25)
        assert cell.variational == variational


def test_a_fed_dropout_rate_is_reported(tmp_path):
    def build(feeds):
        keep = feeds.placeholder(np.float32(1))
        return dynamic(lambda: cells.DropoutWrapper(gru(), keep, keep))(feeds)

    written = write(tmp_path, build, version=2)
    assert "fed at run time" in written.load().notes[0]
    written.check_own_graph()


def test_a_graph_of_one_step(tmp_path):
    def stack():
        return cells.MultiRNNCell([full_lstm(), cells.BasicRNNCell(6), gru()])

    def one_step(feeds):
        cell = stack()
        with v1.variable_scope("rnn"):
            return cell(feeds.x[:, 0], feeds.state(cell))

    expected = write(tmp_path, static(stack))
    write(tmp_path, one_step)
    expected.load()


def test_freezing_the_last_output_of_an_unrolled_bidirectional_layer(tmp_path):
    def last(feeds):
        outputs, *_ = v1.nn.static_bidirectional_rnn(
            gru(), cells.BasicLSTMCell(2), feeds.steps(), dtype=tf.float32
        )
        return outputs[-1], ()

    written = write(tmp_path, last, form="frozen")
    _, outputs = run(interop.load(written.path).layers["bidirectional_rnn"])
    assert_close(outputs[:, -1], written.outputs)


def test_layers_in_a_model_with_two_copies_and_other_weights(tmp_path):
    def network(feeds):
        x = feeds.x @ v1.get_variable("before", [FEATURES, 2])
        with v1.variable_scope("encoder"):
            x, _ = both_ways(gru(), gru(), feeds, x, None)
        x, _ = v1.nn.dynamic_rnn(cells.BasicLSTMCell(6), x, dtype=tf.float32, scope="top")
        return x @ v1.get_variable("after", [6, 2]), ()

    def build(feeds):
        with v1.variable_scope("", reuse=v1.AUTO_REUSE):
            network(feeds)
            feeds.carry.clear()
            return network(feeds)

    written = write(tmp_path, build, train=True)
    model = interop.load(written.path)
    assert list(model.layers) == ["encoder/bidirectional_rnn", "top"]
    assert isinstance(model.layers["top"], jaxrnn.RNN)
    assert set(model.tensors) == {"before", "after"}
    assert "top/basic_lstm_cell/kernel/Adam_1" in model.skipped
    x = INPUTS @ model.tensors["before"]
    _, x = run(model.layers["encoder/bidirectional_rnn"], x, carry=written.carry)
    assert_close(run(model.layers["top"], x)[1] @ model.tensors["after"], written.outputs)


def test_a_layer_inside_another_loop(tmp_path):
    def build(feeds):
        def layer(arguments):
            return v1.nn.dynamic_rnn(cell, *arguments, dtype=tf.float32)[0]

        cell = gru()
        batches = feeds.x[None], feeds.lengths()[None]
        return tf.map_fn(layer, batches, fn_output_signature=tf.float32)[0], ()

    written = write(tmp_path, build, version=2)
    written.load()
    assert "inside another loop" in graph_runners(written.path, Hints())["rnn"].problem


def test_variables_saved_under_other_names(tmp_path):
    names = {}

    def build(feeds):
        result = dynamic(gru)(feeds)
        names.update({f"v{n}": variable for n, variable in enumerate(v1.global_variables())})
        return result

    write(tmp_path, build, var_list=names).load()


def test_a_learned_initial_state_is_reported_and_handed_back(tmp_path):
    def build(feeds):
        state = tf.tile(v1.get_variable("start", [1, 6]), [tf.shape(feeds.x)[0], 1])
        return v1.nn.dynamic_rnn(gru(), feeds.x, initial_state=state)

    written = write(tmp_path, build)
    model = interop.load(written.path)
    assert "initial_carry" in model.notes[0]
    written.carry = [np.tile(model.tensors["start"], (len(INPUTS), 1))]
    written.check(model.layers["rnn"])
