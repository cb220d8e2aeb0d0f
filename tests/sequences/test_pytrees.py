"""Any pytrees, any number of batch axes, constants, and cells that change their own state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests import oracle
from tests.sequences.batch import HOLES, INPUTS, LENGTHS, TREE
from tests.sequences.cells import Attending, Counting, Stateful
from tests.support import BATCH, FEATURES, HIDDEN, STEPS, across_engines, assert_close, make, normal


def counted(mask):
    totals, total = np.zeros(INPUTS.shape), np.zeros((BATCH, FEATURES))
    weights = TREE["id"] + TREE["image"].sum((2, 3))
    for row in range(BATCH):
        for count, t in enumerate(np.flatnonzero(mask[row]), 1):
            totals[row, t] = total[row] = (
                0.5 * total[row] + INPUTS[row, t] * weights[row, t] / count
            )
    return {"steps": mask.sum(1), "total": total}, {"total": totals, "id": TREE["id"] * mask}


@across_engines
@pytest.mark.parametrize("remat", [False, True])
def test_leaf_without_batch_axes_is_kept_for_each_row(engine, remat):
    found = jaxrnn.dynamic_rnn(Counting(), TREE, mask=HOLES, engine=engine, remat=remat)
    assert_close(found, counted(HOLES))


def test_such_a_leaf_stays_shared_without_a_mask_and_can_be_handed_on_with_one():
    assert jaxrnn.dynamic_rnn(Counting(), TREE)[0]["steps"].tolist() == STEPS
    head, tail = (jax.tree.map(lambda a, s=s: a[:, s], TREE) for s in (slice(3), slice(3, None)))
    carry, _ = jaxrnn.dynamic_rnn(Counting(), head, mask=HOLES[:, :3])
    carry, _ = jaxrnn.dynamic_rnn(Counting(), tail, initial_carry=carry)
    assert_close(carry, counted(HOLES | (np.arange(STEPS) >= 3))[0])


@across_engines
@pytest.mark.parametrize("batch_shape", [(), (2, 2)])
@pytest.mark.parametrize("time_major", [False, True])
def test_zero_or_more_batch_axes(batch_shape, time_major, engine):
    cell, rows = make("lstm"), slice(None) if batch_shape else slice(1, 2)
    zeros = cell.initialize_carry(INPUTS[rows, 0].shape)
    mask = np.arange(STEPS) < LENGTHS[rows, None]
    expected = oracle.run(cell, INPUTS[rows], zeros, mask)
    (carry, outputs), inputs, lengths = jax.tree.map(
        lambda a: a.reshape(batch_shape + a.shape[1:]), (expected, INPUTS[rows], LENGTHS[rows])
    )
    if time_major:
        inputs, outputs = np.moveaxis(inputs, -2, 0), np.moveaxis(outputs, -2, 0)
    found = jaxrnn.dynamic_rnn(
        cell, inputs, seq_lengths=lengths, time_major=time_major, engine=engine
    )
    assert_close(found, (carry, outputs))


@across_engines
@pytest.mark.parametrize("memory_steps", [2, 6])
def test_constants_size_the_carry_and_reach_the_step(memory_steps, engine):
    first, memory = make("gru"), normal(2, BATCH, memory_steps, HIDDEN)
    stack = jaxrnn.MultiRNNCell([first, Attending()])
    carry, outputs = jaxrnn.dynamic_rnn(stack, INPUTS, constants={"memory": memory}, engine=engine)
    queries = oracle.run(first, INPUTS, np.zeros((BATCH, HIDDEN)))[1]
    scores = np.einsum("bmf,btf->btm", memory, queries).cumsum(1)
    assert_close((carry[1], outputs), (scores[:, -1], scores.sum(-1)))


@pytest.mark.parametrize("options", [{}, {"engine": "reference"}, {"remat": True}])
def test_state_of_a_cell_is_threaded_through_the_loop(options):
    cell, by_hand = Stateful(), Stateful()
    layer = jaxrnn.RNN(jaxrnn.MultiRNNCell([cell, jaxrnn.ResidualWrapper(Stateful())]), **options)
    layer.cell.cells[1].eval()
    for call in (1, 2):
        expected = np.stack([by_hand(0.0, INPUTS[:, t])[1] for t in range(STEPS)], 1)
        assert_close(layer(INPUTS), 2 * expected)
        assert cell.calls[...] == call * STEPS


@pytest.mark.parametrize("options", [{"reverse": True}, {"mask": HOLES, "remat": True}])
def test_python_constants_stay_python_and_shared_outputs_reach_each_row(options):
    class Slicing(Attending):
        def __call__(self, carry, inputs, *, constants):
            return carry, jnp.ones(len(inputs[0, : constants["width"]]))

    for width in (1, 2):
        constants = {"memory": INPUTS, "width": width}
        outputs = jaxrnn.RNN(Slicing())(INPUTS, constants=constants, **options)
        valid = options.get("mask", np.ones_like(HOLES))
        assert_close(outputs, np.repeat(valid[..., None], width, -1))


def test_plain_python_cell_is_read_anew_at_each_call():
    class Scaling:
        num_feature_axes, factor = 1, 2.0

        def __call__(self, carry, inputs):
            return carry, self.factor * inputs

    cell = Scaling()
    for cell.factor in (2.0, 3.0):
        _, outputs = jaxrnn.dynamic_rnn(cell, INPUTS, initial_carry=jnp.zeros(BATCH))
        assert_close(outputs, cell.factor * INPUTS)
    with pytest.raises(NotImplementedError, match="has no initialize_carry"):
        jaxrnn.dynamic_rnn(cell, INPUTS)


def test_feature_axes_for_each_leaf_settle_an_ambiguous_shape():
    class Summing(Counting):
        num_feature_axes = (1, 2)

        def __call__(self, carry, inputs):
            return carry, inputs[0] + inputs[1].sum(-1)

        initialize_carry = None

    images = normal(1, *INPUTS.shape, 2)
    outputs = jaxrnn.RNN(Summing())((INPUTS, images), seq_lengths=[STEPS] * BATCH, initial_carry=())
    assert_close(outputs, INPUTS + images.sum(-1))


def test_leaves_must_share_their_leading_axes():
    with pytest.raises(ValueError, match=r"\(3, 7\).*do not share leading axes"):
        jaxrnn.dynamic_rnn(Counting(), {**TREE, "id": TREE["id"][:3]})
