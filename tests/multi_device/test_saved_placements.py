"""Parameters return to the devices that they were saved from."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

import jaxrnn
from tests.multi_device.helpers import device_ids
from tests.persistence.helpers import assert_identical, edit_config, gru, sequences, through_file
from tests.support import randomized


def devices_of(module):
    return set().union(*device_ids(nnx.state(module)))


def test_each_layer_returns_to_its_device_and_the_innermost_placement_wins():
    devices = jax.devices("cpu")
    cells = [
        randomized(gru(3, 3), 3),
        jaxrnn.DeviceWrapper(randomized(gru(3, 3), 1), devices[2]),
        jaxrnn.DeviceWrapper(randomized(gru(3, 3), 2), make_single_device_sharding(devices[3])),
    ]
    layer = jaxrnn.RNN(jaxrnn.DeviceWrapper(jaxrnn.MultiRNNCell(cells), "/cpu:1"))
    loaded = through_file(layer)
    assert_identical(loaded(sequences()), layer(sequences()))
    for module in (loaded, jaxrnn.from_config(layer.get_config(), rngs=nnx.Rngs(0))):
        assert [devices_of(cell) for cell in module.cell.cell.cells] == [{1}, {2}, {3}]
    assert devices_of(through_file(layer, placement="cpu:0")) == {0}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_returns_with_its_order_and_axis_types(axis_type, tmp_path):
    grid = np.array(jax.devices("cpu")[3::-1]).reshape(2, 2)
    mesh = Mesh(grid, ("rows", "columns"), axis_types=(axis_type,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec(("rows", "columns"), None))
    path = tmp_path / "cell.safetensors"
    jaxrnn.save(jaxrnn.DeviceWrapper(gru(), sharding), path)
    loaded = jaxrnn.load(path)
    assert loaded.placement == sharding
    assert loaded.cell.kernel[...].sharding.mesh == mesh

    larger = {"devices": [f"cpu:{index}" for index in range(64)], "shape": [8, 8]}
    edit_config(path, lambda config: config["options"]["placement"]["placement"].update(larger))
    with pytest.raises(ValueError, match=r"no device 'cpu:\d+'.*placement='cpu:0'"):
        jaxrnn.load(path)
    assert devices_of(jaxrnn.load(path, placement="cpu:0")) == {0}
