"""The batch divided over one axis of a mesh and the parameters over the other."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.multi_device.helpers import data_mesh, placed, two_by_two
from tests.sequences.cells import Identity
from tests.support import assert_close, new, normal, randomized, results_and_gradients

WIDTH = 4
# Long enough for a CPU to skip steps, and the first shard ends early.
DATA = normal(0, 4, 40, WIDTH), np.int32([3, 0, 40, 11])


def gru(inputs=WIDTH):
    return new(jaxrnn.GRUCell, inputs, WIDTH)


def attending():
    score = jaxrnn.LuongAttention(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    return randomized(jaxrnn.AttentionWrapper(gru(2 * WIDTH), score, rngs=nnx.Rngs(0)))


def ragged(cell, inputs, lengths):
    return jaxrnn.dynamic_rnn(cell, inputs, seq_lengths=lengths)


def attend(cell, inputs, lengths):
    constants = cell.prepare(inputs, lengths)
    return jaxrnn.dynamic_rnn(cell, inputs, seq_lengths=lengths, constants=constants)


def loop(cell, inputs, lengths):
    def body(state):
        return cell(state[0], state[0])[0], state[1] - 1

    start = inputs[:, 0], lengths
    return jaxrnn.while_loop(lambda state: state[1] > 0, body, start, max_steps=40).carry[0]


def search(cell, inputs, lengths):
    parts = {"embed": functools.partial(jax.nn.one_hot, num_classes=WIDTH), "project": jnp.sin}
    limits = {"end_token": 1, "max_steps": 6, "beam_width": 2}
    return jaxrnn.beam_search(cell, inputs[:, 0], lengths % WIDTH, **parts, **limits).log_probs


CASES = {
    "builtin": (lambda: new(jaxrnn.LSTMCell, WIDTH, WIDTH), ragged),
    "foreign": (lambda: new(nnx.OptimizedLSTMCell, WIDTH, WIDTH), ragged),
    "attention": (attending, attend),
    "loop": (gru, loop),
    "search": (gru, search),
}
each_case = pytest.mark.parametrize("case", CASES)


def differentiated(fn, cell, inputs, lengths):
    def run(lengths, *moving):
        return results_and_gradients(lambda *a: fn(*a, lengths), *moving)

    return jax.jit(run)(lengths, cell, inputs)


@functools.cache
def on_one_device(case):
    build, fn = CASES[case]
    return jax.device_get(differentiated(fn, build(), *DATA))


def divided(case, mesh):
    """The case's arguments, with the parameters divided by column."""
    by_column = jax.tree.map(
        lambda a: placed(a, mesh, P(*[None] * (a.ndim - 1), "model")), CASES[case][0]()
    )
    return by_column, *placed(DATA, mesh, P("data"))


def by_data_alone(fn, check_vma=True):
    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P("data")}
    return jax.shard_map(fn, axis_names={"data"}, check_vma=check_vma, **specs)


@each_case
@pytest.mark.parametrize(
    ("axis_type", "check_vma"),
    [(AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, True)],
)
def test_shard_map_over_the_data_alone(case, axis_type, check_vma):
    """Shards that ran different numbers of steps would wait for ever at the model axis."""
    (expected, gradients), fn = on_one_device(case), by_data_alone(CASES[case][1], check_vma)
    with jax.set_mesh(mesh := two_by_two(axis_type)):
        arguments = divided(case, mesh)
        assert_close(jax.jit(fn)(*arguments), expected)
        assert_close(differentiated(fn, *arguments)[1], gradients)


@each_case
@pytest.mark.parametrize("in_context", [True, False])
def test_explicit_mesh_without_jit(case, in_context):
    expected, mesh = on_one_device(case)[0], two_by_two(AxisType.Explicit)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        assert_close(CASES[case][1](*divided(case, mesh)), expected)


def test_a_collective_in_the_cell():
    class Passing(Identity):
        def __call__(self, carry, inputs):
            return carry, jax.lax.ppermute(inputs, "data", [(0, 2), (2, 0), (1, 1), (3, 3)])

    with jax.set_mesh(data_mesh(AxisType.Auto)):
        outputs = jax.jit(by_data_alone(ragged))(Passing(), *DATA)[1]
    assert_close(np.asarray(outputs)[[0, 2], :3], DATA[0][[2, 0], :3])
