"""Per-example loops and decoding on a sharded batch equal those on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.decoding.helpers import END, GRU, attending, parts_around
from tests.multi_device.helpers import data_mesh, placed
from tests.support import assert_close, normal

# With two rows to a shard, one shard never starts and each takes other branches.
COUNTS = np.int32([0, 0, 3, 1, 0, 2, 3, 3])


def control_flow(kernel, x, counts):
    def body(carry):
        h, left = carry
        branches = [lambda: jnp.tanh(h @ kernel / left), lambda: h * jnp.sqrt(left - 2.5) @ kernel]
        return (jaxrnn.switch(left > 2, branches), left - 1), h

    def step(total, h):
        return total + h @ kernel[0], total

    loop = jaxrnn.while_loop(
        lambda c: c[1] > 0, body, (x[:, 0], counts), max_steps=3, has_outputs=True
    )
    total, _ = jaxrnn.scan(step, 0.0, loop.outputs, seq_lengths=loop.steps)
    return jaxrnn.switch(counts % 2, [jnp.sin, jnp.cos], total)


def decoding(parts, x, counts):
    given = {"carry": None, "start_tokens": counts % 3, "end_token": END, "max_steps": 4}
    given |= parts | {"constants": parts["cell"].prepare(x, counts)}
    given["embed"] = lambda tokens: jax.nn.one_hot(tokens, 3) @ parts["embed"].embedding[...]
    greedy = jaxrnn.decode(**given, sample=jaxrnn.Sampler(0.0, 2, 0.9), rngs=jax.random.key(0))
    beams = jaxrnn.beam_search(**given, beam_width=2)
    return greedy.log_probs + greedy.tokens[:, 1], beams.log_probs, beams.tokens


CASES = {control_flow: normal(0, 3, 3), decoding: parts_around(attending)}
DATA = normal(1, 8, 3, 3), COUNTS


def run(fn, weights, *data):
    if isinstance(weights, dict):  # Decoding is compared in its values alone.
        return jax.jit(fn)(weights, *data)
    return jax.jit(jax.value_and_grad(lambda *a: fn(*a).sum(), (0, 1)))(weights, *data)


@functools.cache
def on_one_device(fn):
    return jax.device_get(run(fn, CASES[fn], *DATA))


@pytest.mark.parametrize("fn", CASES, ids=lambda fn: fn.__name__)
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_equals_one_device(fn, mode):
    expected, weights = on_one_device(fn), jax.device_get(CASES[fn])
    mesh = data_mesh(AxisType.Auto if mode == "auto" else AxisType.Explicit)
    if mode == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
    with jax.set_mesh(mesh):
        assert_close(run(fn, weights, *placed(DATA, mesh, P("data"))), expected)


def test_shards_draw_different_tokens():
    parts = jax.device_get(GRU)
    options = {"end_token": None, "max_steps": 30, "sample": jaxrnn.Sampler(9.0)}

    @jax.shard_map(
        mesh=data_mesh(AxisType.Auto),
        in_specs=P("data"),
        out_specs=P("data"),
    )
    def sample(start):
        return jaxrnn.decode(
            **parts, carry=None, start_tokens=start, rngs=jax.random.key(0), **options
        ).tokens

    assert len(np.unique(jax.jit(sample)(np.zeros(8, np.int32)), axis=0)) == 8
