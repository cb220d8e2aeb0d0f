import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn
from jaxrnn import DeviceWrapper
from tests.multi_device.helpers import data_mesh, device_ids
from tests.sequences.batch import INPUTS, LENGTHS, RESETS
from tests.support import HIDDEN, assert_close, make, results_and_gradients


def unplaced(cell, _):
    return cell


@pytest.mark.parametrize(
    "placement",
    [
        lambda: jax.devices()[2],
        lambda: "/cpu:2",
        lambda: "/device:CPU:2",
        lambda: jax.sharding.make_single_device_sharding(jax.devices()[2]),
    ],
)
def test_parameters_carry_and_outputs_land_on_the_device(placement):
    cell = DeviceWrapper(make("lstm"), placement())
    elsewhere = jax.device_put(INPUTS, jax.devices()[1])
    carry = cell.initialize_carry(INPUTS[:, 0].shape)
    results = jaxrnn.dynamic_rnn(cell, elsewhere, seq_lengths=LENGTHS)
    everything = nnx.state(cell), carry, cell(carry, elsewhere[:, 0]), results
    assert device_ids(everything) == [[2]] * 11
    assert_close(results, jaxrnn.dynamic_rnn(make("lstm"), INPUTS, seq_lengths=LENGTHS))


def pipeline(place):
    dropped = jaxrnn.DropoutWrapper(
        place(make("gru", HIDDEN), "cpu:2"), input_rate=0.2, state_rate=0.2
    )
    stack = jaxrnn.MultiRNNCell([place(make("lstm"), "cpu:1"), jaxrnn.ResidualWrapper(dropped)])
    return jaxrnn.Bidirectional(jaxrnn.RNN(stack), jaxrnn.RNN(place(make("gru"), "cpu:3")))


def test_layers_on_different_devices_with_gradients():
    def run(model, inputs):
        steps = {"seq_lengths": LENGTHS, "resets": RESETS}
        return model(inputs, rngs=jax.random.key(0), **steps)

    model = pipeline(DeviceWrapper)
    found = results_and_gradients(run, model, INPUTS)
    assert_close(found, results_and_gradients(run, pipeline(unplaced), INPUTS))
    assert device_ids(found[1][0]) == device_ids(model) == [[3]] * 4 + [[1]] * 3 + [[2]] * 4
    carry, _ = model(INPUTS, rngs=jax.random.key(0), return_carry=True)
    assert device_ids(carry) == [[1], [1], [2], [3]]


def test_reference_engine_steps_across_devices():
    def run(place):
        stack = jaxrnn.MultiRNNCell(
            [place(make("simple"), "cpu:1"), place(make("simple", HIDDEN), "cpu:2")]
        )
        return jaxrnn.dynamic_rnn(stack, INPUTS[:, :3], engine="reference")

    assert_close(found := run(DeviceWrapper), run(unplaced))
    assert device_ids(found) == [[1], [2], [2]]


def test_innermost_placement_wins():
    inner = jaxrnn.DropoutWrapper(DeviceWrapper(make("gru"), "cpu:1"), output_rate=0.5)
    cell = DeviceWrapper(jaxrnn.MultiRNNCell([inner, make("gru", HIDDEN)]), "cpu:2")
    assert device_ids(nnx.state(cell)) == [[1]] * 4 + [[2]] * 4
    results = jaxrnn.dynamic_rnn(cell, INPUTS, seq_lengths=LENGTHS, rngs=jax.random.key(0))
    assert device_ids(results) == [[1], [2], [2]]


def test_one_device_inside_jit_is_refused_with_the_alternative():
    layer = jaxrnn.RNN(DeviceWrapper(make("gru"), "cpu:1"))
    with pytest.raises(ValueError, match=r"inside jax.jit.*un-jitted.*NamedSharding"):
        jax.jit(lambda x: layer(x))(INPUTS)


@pytest.mark.parametrize("name", ["gpu:1", "/cpu:4", "banana"])
def test_unknown_device_lists_those_present(name):
    with pytest.raises(ValueError, match="Choose from cpu:0, cpu:1, cpu:2, cpu:3"):
        DeviceWrapper(make("gru"), name)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("transform", "engine"), [(lambda fn: fn, "auto"), (jax.jit, "reference")])
def test_sharding(transform, axis_type, engine):
    def run(cell, inputs):
        return jaxrnn.dynamic_rnn(cell, inputs, seq_lengths=LENGTHS, engine=engine)

    expected = results_and_gradients(run, make("lstm"), INPUTS)
    mesh = data_mesh(axis_type)
    cell = DeviceWrapper(make("lstm"), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        found = transform(lambda *a: results_and_gradients(run, *a))(cell, jnp.asarray(INPUTS))
    assert_close(found, expected)
    assert device_ids(nnx.state(cell)) == [[0, 1, 2, 3]] * 3
    assert [leaf.addressable_shards[0].data.shape[0] for leaf in jax.tree.leaves(found[0])] == [
        1
    ] * 3
