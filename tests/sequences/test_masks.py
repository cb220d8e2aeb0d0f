"""Lengths, masks, resets and reversal, against rows that are run alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis.extra.numpy import arrays

import jaxrnn
from tests import oracle
from tests.sequences.batch import HOLES, INPUTS, LENGTHS, WITHIN, poisoned
from tests.sequences.cells import Singular
from tests.support import (
    BATCH,
    CELLS,
    FEATURES,
    HIDDEN,
    STEPS,
    across_engines,
    assert_close,
    make,
    new,
    normal,
    random_carry,
    results_and_gradients,
    run_with_gradients,
)

FLAGS = arrays(bool, (BATCH, STEPS))
differentiate = jax.jit(run_with_gradients, static_argnames=("engine", "reverse"))


@across_engines
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CELLS)
@given(mask=FLAGS, resets=FLAGS)
def test_any_mask_and_resets_with_poisoned_padding(name, reverse, engine, mask, resets):
    cell, mask, resets = make(name), mask ^ HOLES, resets ^ np.eye(BATCH, STEPS, 2, bool)
    carry = random_carry(cell, INPUTS)
    results, gradients = differentiate(
        cell, poisoned(INPUTS, mask), carry, mask, resets, engine=engine, reverse=reverse
    )
    alone = functools.partial(oracle.run, mask=mask, resets=resets, reverse=reverse)
    oracle.assert_matches(alone, (cell, INPUTS, carry), results, gradients)
    assert not np.asarray(results[1])[~mask].any()
    assert not np.asarray(gradients[1])[~mask].any()


@across_engines
@pytest.mark.parametrize("build", [Singular, lambda: new(nnx.LSTMCell)], ids=["singular", "flax"])
def test_foreign_cells_never_see_padding(build, engine):
    cell = build()
    carry = random_carry(cell, INPUTS)

    def by_hand(cell, inputs, carry):
        rows = []
        for row in range(BATCH):
            state = jax.tree.map(lambda leaf, row=row: leaf[row], carry)
            outputs = jnp.zeros((STEPS, HIDDEN))
            for t in np.flatnonzero(HOLES[row]):
                state, y = cell(state, inputs[row, t])
                outputs = outputs.at[t].set(y)
            rows.append((state, outputs))
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)

    found = differentiate(
        cell, poisoned(INPUTS, HOLES), carry, HOLES, None, engine=engine, reverse=False
    )
    assert_close(found, results_and_gradients(by_hand, cell, jnp.asarray(INPUTS), carry))


@across_engines
def test_cell_that_blows_up_when_run_on(engine):
    cell = make("simple", activation_fn="relu")
    cell.recurrent_kernel[...], cell.bias[...] = 100 * jnp.eye(HIDDEN), jnp.ones(HIDDEN)
    inputs, carry = normal(0, BATCH, 40, FEATURES), jnp.ones((BATCH, HIDDEN))
    mask = np.arange(40) < np.array([[2], [3], [0], [1]])
    found = differentiate(cell, inputs, carry, mask, None, engine=engine, reverse=False)
    oracle.assert_matches(functools.partial(oracle.run, mask=mask), (cell, inputs, carry), *found)


@across_engines
def test_resets_start_from_the_cells_own_carry(engine):
    cell, resets = Singular(), np.broadcast_to(np.arange(STEPS) == 3, (BATCH, STEPS))
    run = functools.partial(jaxrnn.dynamic_rnn, cell, engine=engine)
    carry, outputs = run(INPUTS, resets=resets, initial_carry=random_carry(cell, INPUTS))
    assert_close((carry, outputs[:, 3:]), run(INPUTS[:, 3:]))


@across_engines
@pytest.mark.parametrize("mask", [None, WITHIN, HOLES], ids=["dense", "lengths", "holes"])
def test_reverse_without_keep_order_starts_at_the_last_valid_step(mask, engine):
    cell = make("gru")
    carry = random_carry(cell, INPUTS)
    final, aligned = oracle.run(cell, INPUTS, carry, mask, reverse=True)
    expected = np.zeros_like(aligned)
    for row in range(BATCH):
        valid = aligned[row] if mask is None else aligned[row, mask[row]]
        expected[row, : len(valid)] = valid[::-1]
    options = {"mask": mask, "initial_carry": carry, "reverse": True, "engine": engine}
    assert_close(jaxrnn.dynamic_rnn(cell, INPUTS, **options), (final, expected))


@across_engines
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_chunks_with_the_carry_handed_on_equal_one_run(name, engine):
    cell, inputs, pieces = make(name), normal(1, BATCH, 3 * STEPS, FEATURES), []
    lengths = np.array([21, 9, 0, 5])
    carry = start = random_carry(cell, inputs)
    for first in range(0, 3 * STEPS, STEPS):
        left = np.clip(lengths - first, 0, STEPS)
        carry, outputs = jaxrnn.dynamic_rnn(
            cell,
            inputs[:, first : first + STEPS],
            seq_lengths=left,
            initial_carry=carry,
            engine=engine,
        )
        pieces.append(outputs)
    mask = np.arange(3 * STEPS) < lengths[:, None]
    assert_close((carry, np.concatenate(pieces, 1)), oracle.run(cell, inputs, start, mask))
    assert_close(jax.tree.map(lambda a: a[2], carry), jax.tree.map(lambda a: a[2], start), 0)


@across_engines
@pytest.mark.parametrize("shape", [(BATCH, 0), (0, STEPS), (0, 0)])
def test_no_steps_and_no_rows(shape, engine):
    cell, inputs = make("lstm"), np.zeros((*shape, FEATURES), np.float32)
    start, lengths = random_carry(cell, inputs), np.zeros(shape[0], int)
    options = {"seq_lengths": lengths, "initial_carry": start, "reverse": True, "engine": engine}
    results, gradients = results_and_gradients(
        lambda c: jaxrnn.dynamic_rnn(c, inputs, **options), cell
    )
    assert_close(results, (start, np.zeros((*shape, HIDDEN))), 0)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(
    "lengths", [LENGTHS.tolist(), tuple(LENGTHS), LENGTHS.astype(np.uint8), jnp.asarray(LENGTHS)]
)
def test_kinds_of_lengths_combine_with_a_mask(lengths):
    cell = make("gru")
    found = jaxrnn.dynamic_rnn(cell, INPUTS, seq_lengths=lengths, mask=HOLES.astype(np.float32))
    assert_close(found, oracle.run(cell, INPUTS, np.zeros((BATCH, HIDDEN)), WITHIN & HOLES))


def test_narrow_lengths_with_more_steps_than_they_can_count():
    outputs = jaxrnn.RNN(make("simple"))(normal(0, 1, 300, FEATURES), seq_lengths=np.int8([100]))
    np.testing.assert_array_equal(outputs[0].any(-1), np.arange(300) < 100)


@across_engines
def test_traced_lengths_are_clamped(engine):
    layer = jaxrnn.RNN(make("gru"), reverse=True, return_carry=True, engine=engine)
    found = jax.jit(lambda lengths: layer(INPUTS, seq_lengths=lengths))(jnp.array([99, 3, -1, 5]))
    assert_close(found, layer(INPUTS, seq_lengths=LENGTHS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_lengths": [7, 3, -1, 5]}, "holds -1, but lengths must lie between 0 and the 7"),
        ({"seq_lengths": jnp.array([8, 3, 1, 5])}, "holds 8"),
        ({"seq_lengths": LENGTHS[:, None]}, r"shape \(4, 1\).*shape \(4,\)"),
        ({"seq_lengths": LENGTHS * 1.0}, "must be integers"),
        ({"mask": HOLES.T}, r"mask has shape \(7, 4\).*shape \(4, 7\)"),
        ({"resets": LENGTHS}, r"resets has shape \(4,\).*shape \(4, 7\)"),
        ({"initial_carry": jnp.zeros((1, HIDDEN))}, r"shape \(1, 5\).*needs \(4, 5\)"),
        ({"initial_carry": jnp.zeros((BATCH, 1))}, r"shape \(4, 1\).*needs \(4, 5\)"),
        ({"initial_carry": (jnp.zeros((BATCH, HIDDEN)),) * 2}, r"needs \(4, 5\)"),
        ({"engine": "cudnn"}, "Unknown engine 'cudnn'"),
        ({"unroll": 0.5}, "unroll must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jaxrnn.dynamic_rnn(make("gru"), INPUTS, **options)
