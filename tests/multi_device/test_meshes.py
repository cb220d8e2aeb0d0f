import functools

import jax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.multi_device import training
from tests.multi_device.helpers import KINDS, data_mesh, placed, two_by_two
from tests.sequences.batch import HOLES, INPUTS, RESETS
from tests.sequences.cells import Singular
from tests.support import (
    FEATURES,
    across_engines,
    assert_close,
    make,
    new,
    results_and_gradients,
)


@functools.cache
def trained_on_one_device():
    return training.train(training.loss, training.new_model(), training.DATA)[0]


@pytest.mark.parametrize("options", [{}, {"engine": "reference"}, {"remat": True}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_data_parallel_training_matches_one_device(kind, options):
    mesh = data_mesh(KINDS[kind])
    model, loss = (
        placed(training.new_model(), mesh, P()),
        functools.partial(training.loss, **options),
    )
    if kind == "shard_map":
        loss = jax.shard_map(
            lambda *a: jax.lax.pmean(training.loss(*a, **options), "data"),
            in_specs=(P(), P(), *[P("data")] * 3),
            out_specs=P(),
        )
    with jax.set_mesh(mesh):
        found, program = training.train(loss, model, placed(training.DATA, mesh, P("data")))
    assert_close(found, trained_on_one_device())
    assert "all-reduce" in program and "all-gather" not in program


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "build",
    [lambda: make("full_lstm"), lambda: new(nnx.GRUCell), Singular],
    ids=["builtin", "flax", "own"],
)
def test_default_carry_with_masks_resets_and_reversal(build, kind):
    def run(cell, inputs, mask, resets):
        return jaxrnn.dynamic_rnn(cell, inputs, mask=mask, resets=resets, reverse=True)

    def differentiate(run, cell, inputs, *flags):
        return results_and_gradients(lambda *a: run(*a, *flags), cell, inputs)

    data, mesh = (
        (INPUTS, HOLES, RESETS),
        data_mesh(KINDS[kind]),
    )
    expected, cell = differentiate(run, build(), *data), placed(build(), mesh, P())
    if kind == "shard_map":
        run = jax.shard_map(run, in_specs=(P(), *[P("data")] * 3), out_specs=P("data"))
    with jax.set_mesh(mesh):
        arguments = cell, *placed(data, mesh, P("data"))
        program = jax.jit(functools.partial(differentiate, run)).lower(*arguments).compile()
        assert_close(program(*arguments), expected)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_inputs_without_a_mesh_in_context(axis_type):
    layer, inputs = (
        jaxrnn.RNN(make("lstm")),
        placed(INPUTS, data_mesh(axis_type), P("data")),
    )
    outputs = layer(inputs, mask=HOLES)
    assert_close(outputs, layer(INPUTS, mask=HOLES))
    assert outputs.sharding.is_equivalent_to(inputs.sharding, 3)


@across_engines
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kind", [jaxrnn.LSTMCell, jaxrnn.GRUCell])
def test_parameters_sharded_over_the_hidden_axis(kind, axis_type, engine):
    def build(wrap):
        draw = nnx.initializers.normal(0.5)
        matrices = dict.fromkeys(
            ("kernel_init", "recurrent_kernel_init"), wrap(draw, (None, "model"))
        )
        return kind(FEATURES, 6, bias_init=wrap(draw, ("model",)), rngs=nnx.Rngs(0), **matrices)

    def run(cell, inputs):
        return jaxrnn.dynamic_rnn(cell, inputs, mask=HOLES, engine=engine)

    expected = results_and_gradients(run, build(lambda draw, _: draw), INPUTS)
    with jax.set_mesh(mesh := two_by_two(axis_type)):
        cell = build(nnx.with_partitioning)
        found = jax.jit(functools.partial(results_and_gradients, run))(
            cell, placed(INPUTS, mesh, P("data"))
        )
    assert_close(found, expected)
    assert cell.recurrent_kernel[...].sharding.spec == P(None, "model")
