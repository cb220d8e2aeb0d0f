"""On a CPU, inference with a user's cell leaves out the steps that no row needs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxrnn
from tests import oracle
from tests.sequences.batch import HOLES, INPUTS, RESETS, TREE, poisoned
from tests.sequences.cells import Counting, Identity, Opaque, Singular, Stateful
from tests.support import BATCH, STEPS, assert_close, make, new, random_carry

TIMES = np.arange(STEPS)
INSIDE = HOLES & (TIMES >= 2) & (TIMES < 6)


@pytest.mark.parametrize("reverse", [False, True])
@given(flags=arrays(bool, (2, BATCH, STEPS)), ends=st.tuples(*[st.integers(0, STEPS)] * 2))
def test_any_span_of_valid_steps(reverse, flags, ends):
    mask = (flags[0] ^ HOLES) & (min(ends) <= TIMES) & (max(ends) > TIMES)
    cell, resets = make("lstm"), flags[1] ^ RESETS
    carry, steps = random_carry(cell, INPUTS), {"mask": mask, "resets": resets, "reverse": reverse}
    found = jaxrnn.dynamic_rnn(
        Opaque(cell), poisoned(INPUTS, mask), initial_carry=carry, keep_order=True, **steps
    )
    assert_close(found, oracle.run(cell, INPUTS, carry, **steps))


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (Counting, TREE),
        (Stateful, INPUTS),
        (lambda: jaxrnn.DropoutWrapper(new(nnx.GRUCell), state_rate=0.5), INPUTS),
    ],
    ids=["shared leaf", "stateful", "dropout"],
)
def test_results_and_state_equal_those_of_all_steps(build, inputs):
    def run(engine):
        cell, key = build(), jax.random.key(0)
        results = jaxrnn.dynamic_rnn(cell, inputs, mask=INSIDE, rngs=key, engine=engine)
        return results, nnx.state(cell, nnx.Not(nnx.RngKey))

    assert_close(run("auto"), run("reference"))


def test_vmap_over_masks():
    masks = np.stack([INSIDE, HOLES & (TIMES < 3), np.zeros_like(HOLES)])

    def run(engine, mask):
        return jaxrnn.dynamic_rnn(Singular(), INPUTS, mask=mask, engine=engine)

    found, expected = (jax.vmap(functools.partial(run, e))(masks) for e in ("auto", "reference"))
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("effect", "engine", "count"),
    [(False, "auto", 4), (False, "reference", STEPS), (True, "auto", STEPS)],
)
def test_which_steps_run(effect, engine, count):
    calls = []

    def note(inputs):
        calls.append(None)
        return inputs

    class Watched(Identity):
        def __call__(self, carry, inputs):
            call = jax.experimental.io_callback if effect else jax.pure_callback
            return carry, call(note, jax.ShapeDtypeStruct(inputs.shape, inputs.dtype), inputs)

    outputs = jaxrnn.dynamic_rnn(Watched(), INPUTS, mask=INSIDE, engine=engine)[1]
    assert_close(outputs, INPUTS * INSIDE[..., None])
    assert len(calls) == count


@pytest.mark.parametrize("sizes", [f"{BATCH}, {STEPS}", "b, t"])
def test_export_for_several_platforms(sizes):
    cell, sizes = Singular(), jax.export.symbolic_shape(sizes)

    def run(inputs, mask):
        return jaxrnn.dynamic_rnn(cell, inputs, mask=mask)

    types = jax.ShapeDtypeStruct((*sizes, 3), jnp.float32), jax.ShapeDtypeStruct(sizes, bool)
    exported = jax.export.export(jax.jit(run), platforms=["cpu", "cuda", "tpu"])(*types)
    expected = jaxrnn.dynamic_rnn(cell, INPUTS, mask=INSIDE, engine="reference")
    assert_close(exported.call(INPUTS, INSIDE), expected)
