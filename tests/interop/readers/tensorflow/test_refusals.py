"""What merely looks like a standard cell is refused by name, not loaded as another function."""

import pytest

import interop
from interop._errors import UnsupportedError
from interop._hints import Hints
from interop._load import read
from interop.verification._tf1_graph import graph_runners
from tests.interop.readers._comparing import FEATURES, INPUTS, run
from tests.interop.readers.tensorflow._cells import Custom, linear, lstm_like
from tests.interop.readers.tensorflow._writing import cells, dynamic, static, tf, v1, write
from tests.support import assert_close


def normalised(x, _):
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def zoneout(new, old):
    return 0.9 * new + 0.1 * old


def random_zoneout(new, old):
    return tf.where(tf.random.uniform(tf.shape(new)) >= 0.1, new, old)


CHANGES = {
    "layer norm": {"gates": normalised},
    "normalised input": {"x": normalised},
    "zoneout of c": {"c": zoneout},
    "zoneout of h": {"h": zoneout},
    "random zoneout": {"h": random_zoneout},
    "unscaled dropout": {"h": lambda h, _: h * tf.floor(0.5 + tf.random.uniform(tf.shape(h)))},
    "one-sided clip": {"c": lambda c, _: tf.clip_by_value(c, 0, 3)},
    "scaled output": {"y": lambda y, _: 2 * y},
    "highway": {"y": zoneout},
    "input feeding": {"x": lambda x, h: x + h},
}


@pytest.mark.parametrize("driver", [dynamic, static])
@pytest.mark.parametrize("change", CHANGES)
def test_custom_cells_under_standard_names(tmp_path, driver, change):
    written = write(tmp_path, driver(lambda: lstm_like(FEATURES, **CHANGES[change])))
    with pytest.raises(UnsupportedError, match=r"No recurrent layer .* 'rnn'"):
        read(written.path, Hints(assume_defaults=True))


def test_zoneout_in_a_graph_of_one_step(tmp_path):
    def build(feeds):
        cell = lstm_like(6, h=zoneout)
        return cell(feeds.x[:, 0], feeds.state(cell))

    with pytest.raises(UnsupportedError, match="changed between steps"):
        read(write(tmp_path, build).path)


@pytest.mark.parametrize("activation", [tf.sin, lambda x: tf.nn.leaky_relu(x, 0.3)])
def test_unknown_activations(tmp_path, activation):
    written = write(tmp_path, dynamic(lambda: cells.GRUCell(6, activation)), form="frozen")
    with pytest.raises(UnsupportedError, match="unknown activation"):
        read(written.path)


def test_a_state_that_is_fed_back_crossed(tmp_path):
    def crossed():
        inner = lstm_like(6)
        return Custom("outer", (6, 6), 6, lambda x, state: inner(x, state[::-1]))

    with pytest.raises(UnsupportedError, match="changed between steps"):
        read(write(tmp_path, dynamic(crossed)).path)


def test_steps_skipped_by_a_flag_in_the_state(tmp_path):
    def build(feeds):
        def step(x, state):
            h, skip = state
            new, _ = cell(x, h)
            return new, (v1.where(skip, h, new), tf.reduce_sum(new, 1) > 0)

        cell = cells.GRUCell(6)
        state = feeds.leaf(6), feeds.placeholder([False] * len(INPUTS), [None])
        skipping = Custom("skip", (6, ()), 6, step)
        return v1.nn.dynamic_rnn(skipping, feeds.x, feeds.lengths(), state, dtype=tf.float32)

    with pytest.raises(UnsupportedError, match="which steps it skips"):
        read(write(tmp_path, build).path)


def test_a_dense_layer_of_two_inputs_is_not_recurrent(tmp_path):
    def build(feeds):
        return tf.tanh(linear("", tf.concat([feeds.x[:, 0], feeds.leaf(6)], 1), 6)), ()

    with pytest.raises(UnsupportedError, match="has no LSTM"):
        read(write(tmp_path, build).path)


def test_other_layers_load_beside_a_refused_one_and_its_cell_on_request(tmp_path):
    def build(feeds):
        v1.nn.dynamic_rnn(cells.GRUCell(2), feeds.x, dtype=tf.float32, scope="encoder")
        with v1.variable_scope("decoder"):
            return dynamic(lambda: lstm_like(6, y=lambda y, _: 2 * y))(feeds)

    written = write(tmp_path, build)
    found = read(written.path)
    assert (list(found.layers), list(found.refused)) == (["encoder"], ["decoder/rnn"])
    assert "decoder/rnn.cells_only" in found.refused["decoder/rnn"]
    assert set(found.tensors) == {name for name in written.variables if "decoder" in name}

    model = interop.load(written.path, values={"decoder/rnn.cells_only": True})
    _, outputs = run(model.layers["decoder/rnn"], INPUTS, written.lengths, written.carry)
    assert_close(2 * outputs, written.outputs)


@pytest.mark.parametrize("version", [1, 2])
def test_side_effects_are_never_run(tmp_path, version):
    marker = tmp_path / "written by the graph"

    def build(feeds):
        def step(x, state):
            with tf.control_dependencies([tf.io.write_file(str(marker), "ran")]):
                return cell(tf.identity(x), state)

        cell = cells.GRUCell(6)
        return dynamic(lambda: Custom("outer", 6, 6, step))(feeds)

    written = write(tmp_path, build, version=version)
    marker.unlink()
    written.load()
    (runner,) = graph_runners(written.path, Hints()).values()
    assert "'WriteFile'" in runner.problem
    with pytest.raises(UnsupportedError, match="WriteFile"):
        runner(INPUTS)
    assert not marker.exists()


def test_what_comes_before_a_layer_is_not_run_and_gives_its_sizes(tmp_path):
    calls = []

    def build(feeds):
        x = v1.py_func(lambda x: calls.append(1) or x, [feeds.x], tf.float32)
        x = tf.reshape(x, INPUTS.shape)
        return v1.nn.dynamic_rnn(cells.GRUCell(6), x, dtype=tf.float32)

    written = write(tmp_path, build)
    (runner,) = graph_runners(written.path, Hints()).values()
    assert (runner.batch, runner.steps, runner.takes_lengths) == (*INPUTS.shape[:2], False)
    assert_close(runner(INPUTS).outputs, written.outputs)
    assert calls == [1]
