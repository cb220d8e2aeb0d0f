"""The fused engine runs once for each shard of the batch."""

import functools

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.fused.simulation import kernels_in, needs_mosaic, on_gpu
from tests.multi_device.helpers import KINDS, data_mesh, placed
from tests.sequences.batch import HOLES, INPUTS
from tests.support import assert_close, make, results_and_gradients


def both_ways():
    return jaxrnn.Bidirectional(*(jaxrnn.RNN(make("simple", seed=seed)) for seed in range(2)))


def differentiate(engine, layer, inputs, mask, by_hand=False):
    def run(layer, inputs, mask):
        return layer(inputs, mask=mask, engine=engine)

    if by_hand:
        run = jax.shard_map(run, in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
    return results_and_gradients(lambda *a: run(*a, mask), layer, inputs)


@functools.cache
def expected():
    return jax.jit(differentiate, static_argnums=0)("reference", both_ways(), INPUTS, HOLES)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_batch(kind):
    mesh, run = data_mesh(KINDS[kind]), functools.partial(differentiate, "auto")
    run = functools.partial(run, by_hand=kind == "shard_map")
    arguments = placed(both_ways(), mesh, P()), *placed((INPUTS, HOLES), mesh, P("data"))
    with jax.set_mesh(mesh), on_gpu():
        program = jax.jit(run).lower(*arguments).compile()
        found = program(*arguments)
        assert kernels_in(run, *arguments) == (0 if needs_mosaic.args[0] else 2)
    assert_close(found, expected())
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_with_axes_that_do_not_divide_the_batch(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    layer = jaxrnn.RNN(make("gru"))
    with on_gpu():
        outputs = layer(placed(INPUTS[:2], mesh, P("data")))
    assert_close(outputs, layer(INPUTS[:2], engine="reference"))


@needs_mosaic
def test_a_sharding_that_types_do_not_show():
    sharding, layer = NamedSharding(data_mesh(AxisType.Auto), P("data")), jaxrnn.RNN(make("gru"))

    def sharded(engine):
        return jax.jit(lambda x: layer(x, engine=engine), out_shardings=sharding)

    with on_gpu():
        assert kernels_in(sharded("auto"), INPUTS) == 0
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        kernels_in(sharded("fused"), INPUTS)
