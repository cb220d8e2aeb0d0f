import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from tests.control.helpers import drawn, exported, row_of, stacked
from tests.support import assert_close, normal

BATCH, STEPS, POSITIONS = 4, 3, 7
FEATURES, HIDDEN, MEMORY = 2, 5, 6
LENGTHS = np.int32([7, 0, 3, 1])
INPUTS, VALUES = normal(0, BATCH, STEPS, FEATURES), normal(1, BATCH, POSITIONS, MEMORY)
PADDING = np.arange(POSITIONS) >= LENGTHS[:, None]
SCORES = {
    "luong": functools.partial(jaxrnn.LuongAttention, HIDDEN, MEMORY),
    "bahdanau": functools.partial(jaxrnn.BahdanauAttention, HIDDEN, MEMORY, 8),
}


def wrapper(score="luong", features=None, inner=jaxrnn.SimpleRNNCell, dtype=None, **options):
    def build(rngs):
        cell = inner(FEATURES + (features or MEMORY), HIDDEN, dtype=dtype, rngs=rngs)
        attention = SCORES[score](dtype=dtype, rngs=rngs)
        return jaxrnn.AttentionWrapper(
            cell, attention, attention_features=features, rngs=rngs, **options
        )

    return drawn(build)


def float64_loop(cell, carry, inputs, memory):
    """One row, with its memory cut to its length."""
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(nnx.state(cell)))
    inner, score = weights["cell"], weights["attention"]
    (h, context, _), steps = carry, []
    for x in inputs:
        h = np.tanh(
            np.r_[x, context] @ inner["kernel"] + h @ inner["recurrent_kernel"] + inner["bias"]
        )
        keys = memory @ score["memory_kernel"]
        if "query_kernel" in score:
            scores = (
                np.tanh(keys + h @ score["query_kernel"] + score["bias"])
                @ score["score_kernel"][:, 0]
            )
        else:
            scores = keys @ h
        alignments = np.exp(scores) / np.exp(scores).sum()
        context = alignments @ memory
        output = np.r_[h, context]
        if "attention_kernel" in weights:
            output = context = output @ weights["attention_kernel"]
        steps.append((output, np.pad(alignments, (0, POSITIONS - len(memory)))))
    return (h, context, steps[-1][1]), stacked(steps)


@pytest.mark.parametrize(("score", "features"), [("luong", None), ("bahdanau", 9)])
def test_equals_a_float64_loop_whatever_the_padding_holds(score, features):
    cell = nnx.view(wrapper(score, features), return_alignments=True)
    carry = normal(2, BATCH, HIDDEN), normal(3, BATCH, features or MEMORY), np.float32(PADDING)

    def loss(cell, memory):
        constants = cell.prepare(memory, LENGTHS)
        result = jaxrnn.dynamic_rnn(cell, INPUTS, initial_carry=carry, constants=constants)
        return jnp.sin(result[1][0]).sum(), result

    def loop(memory):
        cut = (memory[row, :length] for row, length in enumerate(LENGTHS))
        return stacked(
            [float64_loop(cell, *row_of((carry, INPUTS), i), m) for i, m in enumerate(cut)]
        )

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradients, result = run(cell, np.where(PADDING[..., None], np.nan, VALUES))
        assert_close(gradients, run(cell, VALUES)[0], 0)
    assert_close(result, loop(VALUES))
    assert not np.asarray(gradients[1])[PADDING].any()
    nudge = 1e-6 * np.float64(normal(4, *VALUES.shape))
    ahead, behind = (np.sin(loop(VALUES + sign * nudge)[1][0]).sum() for sign in (1, -1))
    assert_close((np.asarray(gradients[1]) * nudge).sum() * 1e6, (ahead - behind) / 2e-6)


def test_one_export_serves_any_encoder_length_and_a_mask_equals_deleting():
    cell = wrapper("bahdanau")

    def run(inputs, memory, mask):
        return jaxrnn.dynamic_rnn(cell, inputs, constants=cell.prepare(memory, mask=mask))[1]

    program = exported(run, ("b, t, 2", "float32"), ("b, s, 6", "float32"), ("b, s", "bool"))
    kept = np.tile([False, True, True, False, True, False, True], (BATCH, 1))
    deleted = program.call(INPUTS, VALUES[:, kept[0]], kept[:, kept[0]])
    assert_close(program.call(INPUTS, VALUES, kept), deleted)


def test_state_dropout_reaches_the_inner_h_alone():
    cell = wrapper(inner=jaxrnn.LSTMCell)

    @jax.jit
    def change(cell, h):
        constants = cell.prepare(VALUES)
        carry = jax.tree.map(jnp.ones_like, cell.initialize_carry((BATCH, 2), constants=constants))
        carry = carry._replace(inner=carry.inner._replace(h=h))
        plain, dropped = (
            own(carry, INPUTS[:, 0], constants=constants, rngs=jax.random.key(0))
            for own in (cell, jaxrnn.DropoutWrapper(cell, state_rate=0.5))
        )
        return jnp.stack(
            jax.tree.leaves(jax.tree.map(lambda a, b: abs(a - b).max(), plain, dropped))
        )

    assert max(change(cell, np.zeros((BATCH, HIDDEN), "f")).tolist()) < 1e-6
    assert min(change(cell, np.ones((BATCH, HIDDEN), "f")).tolist()) > 1e-2


def test_two_wrappers_in_one_model_read_their_own_memories():
    first = wrapper(features=FEATURES, memory_name="text")
    second = wrapper("bahdanau", memory_name="image")

    @jax.jit
    def run(first, second):
        text, image = first.prepare(VALUES, LENGTHS), second.prepare(-VALUES[:, :2])
        together = jaxrnn.RNN(jaxrnn.MultiRNNCell([first, second]))(INPUTS, constants=text | image)
        between = jaxrnn.RNN(first)(INPUTS, constants=text)
        return together, jaxrnn.RNN(second)(between, constants=image)

    assert_close(*run(first, second))


def test_sixteen_bit_compute_keeps_a_wide_carry():
    cell = wrapper("bahdanau", 9, dtype=jnp.bfloat16)
    carry, outputs = jax.eval_shape(
        lambda: jaxrnn.dynamic_rnn(cell, INPUTS, constants=cell.prepare(VALUES, LENGTHS))
    )
    assert outputs.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in carry} == {"float32"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: SCORES["luong"](dtype=jnp.int32, rngs=nnx.Rngs(0)), "floating-point"),
        (lambda cell: cell.prepare(VALUES[..., :2]), "memory_features=6"),
        (lambda cell: cell.prepare(VALUES, [1, 2, 3, 8]), "memory_lengths holds 8"),
        (lambda cell: cell.prepare(VALUES, [1]), r"memory_lengths has shape \(1,\)"),
        (lambda cell: jaxrnn.dynamic_rnn(cell, INPUTS), "constants=wrapper.prepare"),
        (lambda cell: jaxrnn.dynamic_rnn(cell, INPUTS, constants=VALUES), "no prepared"),
        (lambda cell: cell((), INPUTS[:1, 0], constants=cell.prepare(VALUES)), "batch axes"),
        (lambda cell: cell((), INPUTS[:, 0], constants=cell.prepare(VALUES)), "_replace"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: call(wrapper()))
