"""Has real TensorFlow build a TF1 graph, run it with random weights, and save it."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import interop
from interop._hints import Hints
from interop.verification._tf1_graph import graph_runners
from tests.interop.readers._comparing import FEATURES, INPUTS, LENGTHS, random, run
from tests.support import assert_close

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1
cells = v1.nn.rnn_cell


class Feeds:
    """The placeholders of the graph being built, and their values."""

    def __init__(self):
        self.x = v1.placeholder(tf.float32, [None, None, FEATURES], "x")
        self.values = {self.x: INPUTS}
        self.used_lengths = None
        self.carry = []

    def placeholder(self, value, shape=()):
        tensor = v1.placeholder(tf.as_dtype(np.asarray(value).dtype), shape)
        self.values[tensor] = value
        return tensor

    def lengths(self):
        self.used_lengths = LENGTHS
        return self.placeholder(LENGTHS, [None])

    def steps(self):
        return tf.unstack(self.x, INPUTS.shape[1], axis=1)

    def leaf(self, width):
        self.carry.append(random(len(INPUTS), width, seed=len(self.values)))
        return self.placeholder(self.carry[-1], [None, width])

    def state(self, cell):
        return tf.nest.map_structure(self.leaf, cell.state_size)


@dataclass
class Written:
    path: Path
    lengths: np.ndarray | None
    carry: list
    outputs: np.ndarray
    final: list
    variables: dict

    def check(self, layer):
        self._check_results(*run(layer, INPUTS, self.lengths, self.carry))

    def _check_results(self, final, outputs):
        assert_close(outputs, self.outputs)
        if self.final:
            assert_close(final, self.final)

    def load(self, **options):
        """The model, after checking that its one layer computes what TensorFlow did."""
        model = interop.load(self.path, **options)
        (layer,) = model.layers.values()
        self.check(layer)
        return model

    def check_own_graph(self):
        (runner,) = graph_runners(self.path, Hints()).values()
        assert runner.problem is None
        self._check_results(*runner(INPUTS, self.lengths, self.carry))


@contextmanager
def _graph(version):
    """Version 1 is what TensorFlow 1 wrote: Switch and Merge, and reference variables."""
    enabled = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if version == 2 else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), v1.variable_scope("", use_resource=version == 2):
            yield
    finally:
        (v1.enable_control_flow_v2 if enabled else v1.disable_control_flow_v2)()


def write(folder, build, *, form="checkpoint", version=1, train=False, **saver_options):
    """`build(feeds)` gives batch-major outputs and the final state.

    `form` is "checkpoint", "variables" (no graph), "saved_model" or "frozen".
    """
    config = v1.ConfigProto()
    config.graph_options.place_pruned_graph = True  # Some graphs hold cuDNN's operations.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with _graph(version), v1.Session(config=config) as session:
        feeds = Feeds()
        outputs, final = build(feeds)
        results = [tf.identity(item, "result") for item in [outputs, *tf.nest.flatten(final)]]
        variables = {
            variable: random(*variable.shape, seed=number)
            for number, variable in enumerate(v1.global_variables())
        }
        if train:
            v1.train.AdamOptimizer().minimize(tf.reduce_sum(outputs))
        initial_values = {item.initializer.inputs[1]: variables[item] for item in variables}
        session.run(v1.global_variables_initializer(), initial_values)
        outputs, *final = session.run(results, feeds.values)
        path = Path(folder) / "model"
        if form == "frozen":
            names = [result.op.name for result in results]
            graph = v1.graph_util.convert_variables_to_constants(session, session.graph_def, names)
            path.write_bytes(graph.SerializeToString())
        elif form == "saved_model":
            v1.saved_model.simple_save(session, str(path), {"x": feeds.x}, {"y": results[0]})
        else:
            saver = v1.train.Saver(**saver_options)
            saver.save(session, str(path), write_meta_graph=form == "checkpoint")
    by_name = {variable.op.name: value for variable, value in variables.items()}
    return Written(path, feeds.used_lengths, feeds.carry, outputs, final, by_name)


def dynamic(make_cell, lengths=True):
    def build(feeds):
        cell = make_cell()
        return v1.nn.dynamic_rnn(
            cell, feeds.x, feeds.lengths() if lengths else None, feeds.state(cell)
        )

    return build


def static(make_cell, lengths=False):
    def build(feeds):
        cell = make_cell()
        outputs, final = v1.nn.static_rnn(
            cell,
            feeds.steps(),
            feeds.state(cell),
            sequence_length=feeds.lengths() if lengths else None,
        )
        return tf.stack(outputs, 1), final

    return build


def both_ways(forward, backward, feeds, x, lengths, merge=lambda a, b: tf.concat([a, b], 2)):
    outputs, final = v1.nn.bidirectional_dynamic_rnn(
        forward, backward, x, lengths, feeds.state(forward), feeds.state(backward)
    )
    return merge(*outputs), final


def bidirectional(make_cell, lengths=True, shared=False, **options):
    def build(feeds):
        forward = make_cell()
        backward = forward if shared else make_cell()
        return both_ways(
            forward, backward, feeds, feeds.x, feeds.lengths() if lengths else None, **options
        )

    return build


def stacked_bidirectional(make_cell, depth=2):
    """What tf.contrib.rnn.stack_bidirectional_dynamic_rnn built."""

    def build(feeds):
        x, lengths, finals = feeds.x, feeds.lengths(), []
        for level in range(depth):
            with v1.variable_scope(f"stack_bidirectional_rnn/cell_{level}"):
                x, final = both_ways(make_cell(), make_cell(), feeds, x, lengths)
            finals.append(final)
        return x, finals

    return build


def save_arrays(prefix, arrays):
    """A checkpoint with exactly these names and no graph."""
    tensors = [tf.constant(array) for array in arrays.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=tensors,
    )
    return prefix
