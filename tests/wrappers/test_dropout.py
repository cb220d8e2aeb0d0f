import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrnn
from jaxrnn import DropoutWrapper, MultiRNNCell, ResidualWrapper
from tests.sequences.batch import HOLES, RESETS, TREE, poisoned
from tests.sequences.cells import Counting, Echo, Identity
from tests.support import (
    BATCH,
    HIDDEN,
    STEPS,
    across_engines,
    assert_close,
    compiled_gradients,
    make,
    new,
    normal,
    random_carry,
)

KEY, INPUTS = jax.random.key(0), normal(0, BATCH, STEPS, HIDDEN)


def masks(rate=0.5, key=KEY, shape=(64, 40, 64), **options):
    ones = np.ones(shape, np.float32)
    cell = DropoutWrapper(Echo(), input_rate=rate, state_rate=rate, **options)
    return np.stack(jax.tree.leaves(jaxrnn.RNN(cell)({"a": ones, "b": ones}, rngs=key)))


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


def assert_independent(a, b):
    assert correlation(a, b) < 4.5 / np.sqrt(a.size)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_rate_and_scale(rate):
    drawn = masks(rate)
    assert_close(np.unique(drawn), np.array([0, 1 / (1 - rate)]))
    assert abs((drawn == 0).mean() - rate) < 4.5 * np.sqrt(rate * (1 - rate) / drawn.size)
    # Each element is dropped about as often as chance has it.
    spread = (drawn == 0).mean(2).std() / np.sqrt(rate * (1 - rate) / drawn.shape[2])
    assert 0.95 < spread < 1.05


@pytest.mark.parametrize("variational", [False, True])
def test_masks_differ_by_leaf_row_feature_and_key(variational):
    steps = slice(1) if variational else slice(None)
    drawn, other = (masks(key=jax.random.key(s), variational=variational) for s in (0, 1))
    if variational:
        assert (drawn == drawn[:, :, :1]).all()
    else:
        for lag in (1, 2, 16):
            assert_independent(drawn[:, :, lag:], drawn[:, :, :-lag])
    drawn, other = drawn[:, :, steps], other[:, :, steps]
    assert_independent(drawn, other)
    assert_independent(drawn[:, 1:], drawn[:, :-1])
    assert_independent(drawn[..., 1:], drawn[..., :-1])
    for a, b in itertools.combinations(drawn, 2):
        assert_independent(a, b)


def test_masks_differ_by_layer_and_direction_even_in_a_shared_cell():
    cell, ones = DropoutWrapper(Identity(), output_rate=0.5, variational=True), np.ones((64, 2, 64))
    layer = jaxrnn.RNN(cell)
    forward, backward = jaxrnn.Bidirectional(layer, layer, merge_fn="pair")(ones, rngs=KEY)
    assert_independent(forward[:, 0], backward[:, 0])
    nested = DropoutWrapper(cell, output_rate=0.5, variational=True)
    for twice in (
        jaxrnn.StackedRNN([layer, layer]),
        jaxrnn.RNN(MultiRNNCell([cell, cell])),
        jaxrnn.RNN(nested),
    ):
        assert abs((twice(ones, rngs=KEY) != 0).mean() - 0.25) < 0.03


NESTINGS = {
    "bare": lambda cell: cell,
    "stack": lambda cell: MultiRNNCell([MultiRNNCell([cell]), make("gru", HIDDEN)]),
    "residual": ResidualWrapper,
    "dropout": lambda cell: DropoutWrapper(cell, state_rate=0.5),
    "device": lambda cell: jaxrnn.DeviceWrapper(cell, "cpu"),
}


@across_engines
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    "kind", [jaxrnn.LSTMCell, nnx.OptimizedLSTMCell, jaxrnn.GRUCell, nnx.GRUCell]
)
def test_state_dropout_reaches_only_the_recurrent_product(kind, nesting, engine):
    """Without a recurrent kernel it has no effect at all, so no memory is touched."""
    cell = new(kind, HIDDEN)
    nested = NESTINGS[nesting](cell)
    start = random_carry(nested, INPUTS)

    def first_carry(rngs, rate):
        wrapped = DropoutWrapper(nested, state_rate=jnp.array(rate))
        carry = jaxrnn.dynamic_rnn(wrapped, INPUTS, initial_carry=start, rngs=rngs, engine=engine)[
            0
        ]
        return jax.tree.leaves(carry)[0]

    assert not np.allclose(first_carry(KEY, 0.5), first_carry(KEY, 0.0))
    (cell.dense_h.kernel if hasattr(cell, "dense_h") else cell.recurrent_kernel)[...] *= 0
    assert_close(first_carry(KEY, 0.5), first_carry(jax.random.key(1), 0.0))


@pytest.mark.parametrize("name", ["gru", "gru_before"])
def test_variational_state_dropout_keeps_a_gru_bounded(name):
    cell = DropoutWrapper(make(name, HIDDEN), state_rate=0.2, variational=True)
    cell.cell.bias[HIDDEN : 2 * HIDDEN] = 5.0
    assert abs(jaxrnn.RNN(cell)(normal(0, BATCH, 200, HIDDEN), rngs=KEY)).max() <= 1


def test_state_mask_is_scaled_and_applied_to_h():
    cell, start = (
        make("simple", HIDDEN, activation_fn="linear", use_bias=False),
        jnp.ones((64, HIDDEN)),
    )
    cell.recurrent_kernel[...] = jnp.eye(HIDDEN)
    carry, _ = DropoutWrapper(cell, state_rate=0.75)(start, 0 * start, rngs=KEY)
    assert_close(np.unique(carry), np.array([0, 4]))


class TwoLeaves(Echo):
    def initialize_carry(self, input_shape, rngs=None):
        return {"memory": jnp.ones(input_shape), "view": jnp.ones(input_shape)}

    def __call__(self, carry, inputs):
        return carry, carry


def test_unknown_cell_with_several_leaves_must_say_which_to_drop():
    class Declaring(TwoLeaves):
        def droppable_state(self, carry):
            return {"memory": False, "view": True}

    with pytest.raises(ValueError, match="Pass state_filter="):
        jaxrnn.RNN(DropoutWrapper(TwoLeaves(), state_rate=0.5))(INPUTS, rngs=KEY)
    outputs = jaxrnn.RNN(DropoutWrapper(Declaring(), state_rate=0.5))(INPUTS, rngs=KEY)
    assert outputs["memory"].all() and not outputs["view"].all()


@pytest.mark.parametrize("chosen", [(False, True), jaxrnn.LSTMState(True, False), True])
def test_state_filter_drops_the_outgoing_carry(chosen):
    cell = make("lstm", HIDDEN)
    start, wrapped = (
        random_carry(cell, INPUTS),
        DropoutWrapper(cell, state_rate=0.5, state_filter=lambda _: chosen),
    )
    (plain, expected), (carry, outputs) = (
        c(start, INPUTS[:, 0], rngs=KEY) for c in (cell, wrapped)
    )
    assert_close(outputs, expected)
    for pick, new_leaf, leaf in zip(np.broadcast_to(chosen, 2), carry, plain, strict=True):
        assert np.unique(np.round(new_leaf / leaf, 4)).tolist() == ([0, 2] if pick else [1])


def test_integer_leaves_are_never_dropped():
    rates = {"input_rate": 0.5, "output_rate": 0.5, "state_rate": 0.5}
    cell = DropoutWrapper(Counting(), state_filter=lambda _: True, **rates)
    carry, outputs = jaxrnn.dynamic_rnn(cell, TREE, mask=HOLES, rngs=KEY)
    assert_close((carry["steps"], outputs["id"]), (HOLES.sum(1), TREE["id"] * HOLES), 0)
    assert not outputs["total"][HOLES].all()


def dropped(cell, rates, variational):
    names = ("input_rate", "output_rate", "state_rate")
    return DropoutWrapper(cell, variational=variational, **dict(zip(names, rates, strict=True)))


nestings = st.recursive(
    st.builds(
        lambda build, seed: build(HIDDEN, seed=seed),
        st.sampled_from(
            [functools.partial(make, name) for name in ("lstm", "gru", "gru_before")]
            + [functools.partial(new, nnx.LSTMCell)]
        ),
        st.integers(0, 9),
    ),
    lambda inner: st.one_of(
        st.builds(dropped, inner, st.tuples(*[st.sampled_from([0.3, 0.0])] * 3), st.booleans()),
        st.builds(ResidualWrapper, inner),
        st.builds(MultiRNNCell, st.lists(inner, min_size=2, max_size=2)),
    ),
    max_leaves=2,
)


@settings(max_examples=4)
@given(cell=nestings, variational=st.booleans(), reverse=st.booleans())
def test_engines_agree_on_any_nesting(cell, variational, reverse):
    cell = dropped(cell, (0.2, 0.2, 0.2), variational)

    def differentiate(engine):
        def run(cell, inputs, carry):
            steps = {"mask": HOLES, "resets": RESETS, "reverse": reverse, "engine": engine}
            return jaxrnn.dynamic_rnn(cell, inputs, initial_carry=carry, rngs=KEY, **steps)

        arguments = cell, poisoned(INPUTS, HOLES), random_carry(cell, INPUTS)
        return compiled_gradients(run, *arguments)

    assert_close(differentiate("scan"), differentiate("reference"))


@pytest.mark.parametrize("variational", [False, True])
def test_stepping_by_hand_reproduces_a_sequence_run(variational):
    inner = dropped(make("gru", HIDDEN), (0.2, 0.2, 0.2), not variational)
    cell = dropped(
        MultiRNNCell([make("lstm", HIDDEN), ResidualWrapper(inner)]), (0.2, 0.2, 0.2), variational
    )
    carry, outputs = cell.initialize_carry((BATCH, HIDDEN)), []
    step = jax.jit(lambda carry, x, t: cell(carry, x, rngs=KEY, step=t))
    for t in range(STEPS):
        carry, y = step(carry, INPUTS[:, t], t)
        outputs.append(y)
    assert_close((carry, np.stack(outputs, 1)), jaxrnn.dynamic_rnn(cell, INPUTS, rngs=KEY))
    with pytest.raises(ValueError, match="rngs=key, step=t"):
        cell(carry, INPUTS[:, 0], rngs=nnx.Rngs(0))


def test_nothing_is_kept_on_the_module():
    cell = make("lstm", HIDDEN)
    layer, rngs = jaxrnn.RNN(dropped(cell, (0.5, 0.5, 0.5), True)), nnx.Rngs(0)
    first, second, smaller = (layer(x, rngs=rngs) for x in (INPUTS, INPUTS, INPUTS[:3]))
    assert not np.allclose(first, second) and len(smaller) == 3
    assert_close(nnx.state(layer), nnx.state(cell), 0)


def test_training_needs_rngs_and_evaluation_does_not():
    cell = make("gru", HIDDEN)
    layer, expected = jaxrnn.RNN(dropped(cell, (0.5, 0.5, 0.5), False)), jaxrnn.RNN(cell)(INPUTS)
    assert_close(nnx.view(layer, deterministic=True)(INPUTS), expected)
    layer.eval()
    assert_close(layer(INPUTS), expected)
    layer.train()
    with pytest.raises(ValueError, match=r"Pass rngs=.*eval\(\)"):
        layer(INPUTS)


@pytest.mark.parametrize("rate", [1, -0.1, float("nan"), "0.5", [0.1], jnp.array(1.5), None])
def test_bad_rates(rate):
    with pytest.raises(ValueError, match=r"state_rate must be one number in \[0, 1\)"):
        DropoutWrapper(Echo(), state_rate=rate)


def test_traced_rate_follows_a_schedule():
    @jax.jit
    def run(layer, rate):
        layer.cell.state_rate = layer.cell.input_rate = rate
        return layer(INPUTS, rngs=KEY)

    cell = make("lstm", HIDDEN)
    for rate in (0.0, 0.4):
        expected = jaxrnn.RNN(dropped(cell, (rate, 0, rate), False))(INPUTS, rngs=KEY)
        assert_close(run(jaxrnn.RNN(DropoutWrapper(cell)), rate), expected)
    assert np.isnan(run(jaxrnn.RNN(DropoutWrapper(cell)), 1.0)).all()
