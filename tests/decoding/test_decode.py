import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from tests.control.helpers import exported, stacked
from tests.decoding.helpers import (
    BATCH,
    END,
    GRU,
    START,
    STEPS,
    as_decoded,
    attending,
    parts_around,
    problem,
    python_beam_search,
    rescored,
)
from tests.support import assert_close, compilations

USUAL = {"carry": None, "start_tokens": START, "end_token": END, "max_steps": STEPS}


def test_greedy_equals_a_python_loop():
    lengths = set()
    for given in map(problem, range(8)):
        decoded = jaxrnn.decode(**given, end_token=END, max_steps=STEPS)
        rows = [python_beam_search(given, row, max_steps=STEPS, width=1) for row in range(BATCH)]
        assert_close(decoded, stacked([as_decoded(row[0], STEPS) for row in rows]))
        lengths.update(decoded.lengths.tolist())
    assert {1, STEPS} < lengths


def test_sampling_with_dropout_equals_dynamic_rnn_in_values_and_gradients():
    def build(rngs):
        cell = jaxrnn.MultiRNNCell([nnx.LSTMCell(2, 5, rngs=rngs, keep_rngs=False)])
        return jaxrnn.DropoutWrapper(cell, input_rate=0.3, output_rate=0.3, state_rate=0.3)

    @jax.jit
    def both(parts, key):
        def sampled(parts):
            decoded = jaxrnn.decode(**parts, **USUAL, sample=jaxrnn.Sampler(2.0), rngs=key)
            return decoded.log_probs.sum(), decoded

        def forced(parts):
            result = rescored(parts, START, decoded.tokens, decoded.lengths, rngs=key)
            return result[0].sum(), result

        gradient, decoded = jax.grad(sampled, has_aux=True)(parts)
        return decoded, gradient, jax.grad(forced, has_aux=True)(parts)

    parts = parts_around(build)
    decoded, gradient, expected = both(parts, jax.random.key(0))
    assert len(set(decoded.lengths.tolist())) > 1
    assert_close((gradient, decoded.log_probs, decoded.carry), expected)
    assert both(parts, jax.random.key(1))[0].tokens.tolist() != decoded.tokens.tolist()


@pytest.mark.parametrize("input_rate", [0.0, 0.3])
def test_looking_up_the_input_products_changes_nothing(input_rate):
    def build(rngs):
        first = jaxrnn.DropoutWrapper(
            jaxrnn.LSTMCell(2, 4, rngs=rngs), input_rate=input_rate, state_rate=0.3
        )
        return jaxrnn.MultiRNNCell([first, jaxrnn.GRUCell(4, 5, rngs=rngs)])

    def run(parts, hidden):
        embed = (lambda tokens: parts["embed"](tokens)) if hidden else parts["embed"]
        given = parts | USUAL | {"embed": embed, "end_token": None}
        return jaxrnn.decode(**given, rngs=jax.random.key(0))

    parts = parts_around(build)
    assert_close(run(parts, hidden=False), run(parts, hidden=True))
    table_shape = "f32[3,16]"
    assert (table_shape in str(jax.make_jaxpr(run, 1)(parts, False))) == (input_rate == 0)


def test_draws_differ_by_row_and_step_and_follow_the_model():
    probabilities = np.float32([0.2, 0.5, 0.3])
    parts = GRU | {"project": lambda y: 0 * y[..., :3] + np.log(probabilities)}
    options = {"start_tokens": np.zeros((8, 5), int), "end_token": None, "max_steps": 50}
    decoded = jaxrnn.decode(
        **parts, **USUAL | options, sample=jax.random.categorical, rngs=nnx.Rngs(0)
    )
    tokens = np.asarray(decoded.tokens).reshape(40, 50)
    assert len(np.unique(tokens, axis=0)) == 40
    assert np.unique(tokens, axis=1).shape[1] == 50
    assert_close(np.bincount(tokens.ravel()) / tokens.size, probabilities, 0.03)
    assert not decoded.finished.any()


class Counting(nnx.Module):
    """Has a dict for a carry, with a leaf that has no batch axis, and changes its own state."""

    num_feature_axes = 1

    def __init__(self):
        self.calls = nnx.Variable(jax.numpy.zeros((), int))

    def initialize_carry(self, input_shape):
        return {"time": 0, "sum": np.zeros(input_shape[:-1], np.float32)}

    def __call__(self, carry, x):
        self.calls[...] += 1
        new = {"time": carry["time"] + 1, "sum": carry["sum"] + x[..., 0] + 1}
        return new, 99.0 * jax.nn.one_hot(jax.numpy.where(new["sum"] > 4, END, 2), 3)


@pytest.mark.parametrize("options", [{}, {"beam_width": 1}])
def test_any_carry_and_own_state_and_an_early_stop(options):
    cell, search = Counting(), jaxrnn.beam_search if options else jaxrnn.decode
    decoded = search(
        cell,
        **USUAL | {"max_steps": 1000},
        embed=lambda t: t[..., None],
        project=lambda y: y,
        **options,
    )
    assert decoded.lengths.ravel().tolist() == [3, 2, 2, 3]
    assert decoded.carry["sum"].ravel().tolist() == [7, 6, 6, 7]
    assert int(cell.calls[...]) == int(decoded.carry["time"]) == 3


class Countdown(nnx.Module):
    """Forces a row's tokens, and is NaN on a further step or on the end token's embedding."""

    num_feature_axes = 1

    def __call__(self, carry, x):
        left = carry["left"]
        forced = 2.0 * jax.nn.one_hot(jax.numpy.where(left > 1, 2, END), 3)
        logits = forced + x * jax.numpy.sqrt(left - 0.5)[..., None]
        return {"left": left - 1, "time": carry["time"] + 1}, logits


@pytest.mark.parametrize("options", [{}, {"beam_width": 1}])
def test_steps_past_the_end_reach_no_gradient_and_no_shared_leaf(options):
    search, left = jaxrnn.beam_search if options else jaxrnn.decode, np.float32([1, 3, 2, 1])
    table = np.float32([[0, 0, 0], [np.nan] * 3, [0, 0, 0]])

    def total(table):
        given = USUAL | options | {"carry": {"left": left, "time": 0}}
        decoded = search(Countdown(), **given, embed=lambda t: table[t], project=lambda y: y)
        return decoded.log_probs.sum(), decoded.carry["time"]

    expected = np.zeros((3, 3))
    for start, steps in zip(START, left.astype(int), strict=True):
        tokens = [start, *[2] * (steps - 1), END]
        for t, (fed, chosen) in enumerate(itertools.pairwise(tokens)):
            odds = np.exp(2 * np.eye(3)[chosen])
            expected[fed] += np.sqrt(steps - t - 0.5) * (np.eye(3)[chosen] - odds / odds.sum())
    assert_close(jax.jit(jax.grad(total, has_aux=True))(table), (expected, 3))


@pytest.mark.parametrize("as_function", [False, True])
def test_unjitted_calls_compile_once_and_see_new_parameters(as_function):
    def run(parts, temperature):
        project = (lambda y: parts["project"](y)) if as_function else parts["project"]
        sample, rngs = jaxrnn.Sampler(temperature, top_k=1), jax.random.key(0)
        return jaxrnn.decode(**parts | {"project": project}, **USUAL, sample=sample, rngs=rngs)

    other = nnx.clone(GRU)
    run(other, 1.0)
    other["project"].bias[...] = jax.device_put(np.float32([0, 99, 0]))
    with compilations() as seen:
        decoded = run(other, 1.0 if as_function else 0.5)
    assert (decoded.lengths.tolist(), seen) == ([1] * BATCH, [])


def test_one_export_serves_any_batch_and_encoder_length():
    parts = parts_around(attending)

    def translate(start, memory):
        given = parts | USUAL | {"start_tokens": start, "constants": parts["cell"].prepare(memory)}
        greedy = jaxrnn.decode(**given, sample=jaxrnn.Sampler(0.0, 2, 0.9), rngs=jax.random.key(0))
        return greedy[:3], [a[:, 0] for a in jaxrnn.beam_search(**given, beam_width=1)[:3]]

    program = exported(translate, ("batch", "int32"), ("batch, time, 3", "float32"))
    memory = problem(0)["constants"]["memory"]["values"]
    expected = jaxrnn.decode(**parts, **USUAL, constants=parts["cell"].prepare(memory))
    assert_close(program.call(START, memory), [expected[:3]] * 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sample": jaxrnn.Sampler()}, ValueError, "Sampling needs randomness"),
        ({"sample": True}, TypeError, "Pass jaxrnn.Sampler"),
        ({"end_token": 3}, ValueError, "only 3 logits"),
        ({"end_token": -1}, ValueError, "end_token must be"),
        ({"start_tokens": [0.5]}, ValueError, "must be integers"),
        ({"carry": np.zeros((9, 5))}, ValueError, r"\(9, 5\).*\(4, 5\)"),
        ({"project": lambda y: y.sum(-1)}, ValueError, "project returned shape"),
        ({"cell": jaxrnn.DropoutWrapper(GRU["cell"], input_rate=0.5)}, ValueError, "Pass rngs="),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        jaxrnn.decode(**GRU | USUAL | change)
