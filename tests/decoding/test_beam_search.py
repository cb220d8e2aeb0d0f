import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrnn
from tests.control.helpers import row_of, stacked
from tests.decoding.helpers import (
    BATCH,
    END,
    GRU,
    START,
    STEPS,
    as_decoded,
    problem,
    python_beam_search,
    rescored,
)
from tests.support import assert_close

PENALTIES = st.sampled_from([0.0, 0.6, 3.0, -1.0])
search = functools.partial(jaxrnn.beam_search, end_token=END, max_steps=STEPS)


@given(st.integers(0, 99), PENALTIES)
def test_width_one_is_greedy(seed, length_penalty):
    beams = search(**problem(seed), beam_width=1, length_penalty=length_penalty)
    greedy = jaxrnn.decode(**problem(seed), end_token=END, max_steps=STEPS)
    assert_close(row_of(beams, slice(None), 0), greedy)


@given(st.integers(0, 99), PENALTIES, st.integers(0, BATCH - 1))
def test_stopping_early_loses_no_hypothesis(seed, length_penalty, row):
    given, options = problem(seed), {"length_penalty": length_penalty}
    expected = python_beam_search(given, row, max_steps=STEPS, width=3, **options)[:3]
    beams = search(**given, beam_width=3, **options)
    assert_close(row_of(beams, row), stacked([as_decoded(found, STEPS) for found in expected]))


@pytest.mark.parametrize("length_penalty", [0.0, 1.5])
def test_a_wide_beam_equals_exhaustive_search(length_penalty):
    given, options = problem(1), {"max_steps": 4, "length_penalty": length_penalty}
    beams = search(**given, beam_width=33, **options)
    for row in range(BATCH):
        everything = python_beam_search(given, row, width=None, **options)
        assert len(everything) == 1 + 2 + 4 + 8 * 3
        expected = stacked([as_decoded(found, 4) for found in everything])
        assert_close(row_of(beams, row, slice(31)), expected)
    assert np.isneginf(beams.log_probs)[:, 31:].all()
    assert not np.asarray(beams.lengths)[:, 31:].any()


def test_the_memory_is_never_repeated_for_the_beams():
    text = jax.jit(lambda given: search(**given, beam_width=11)).lower(problem(0)).as_text()
    shapes = {part.split("xf32")[0] for part in text.split("tensor<")}
    assert "4x7x3" in shapes
    assert not [shape for shape in shapes if {"11", "7", "3"} <= set(shape.split("x"))]


def test_variational_dropout_follows_the_hypotheses():
    cell = jaxrnn.DropoutWrapper(GRU["cell"], input_rate=0.4, state_rate=0.4, variational=True)
    parts, key = GRU | {"cell": cell}, jax.random.key(0)
    beams = search(**parts, carry=None, start_tokens=START, beam_width=3, rngs=key)
    score = jax.vmap(lambda *found: rescored(parts, START, *found, rngs=key), 1, 1)
    assert_close((beams.log_probs, beams.carry), jax.jit(score)(beams.tokens, beams.lengths))


def test_a_model_that_gives_nan_shows_it():
    carry = np.zeros((BATCH, 5), np.float32)
    carry[2] = -np.nan
    beams = search(**GRU, carry=carry, start_tokens=START, beam_width=2)
    assert np.isnan(beams.log_probs)[:, 0].tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "options", [{"beam_width": 0}, {"beam_width": 2, "length_penalty": np.nan}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{list(options)[-1]} must be"):
        search(**GRU, carry=None, start_tokens=START, **options)
