import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from tests import oracle
from tests.sequences.batch import HOLES, INPUTS, LENGTHS, RESETS, WITHIN, poisoned
from tests.sequences.cells import both_ways
from tests.support import (
    BATCH,
    FEATURES,
    HIDDEN,
    STEPS,
    across_engines,
    assert_close,
    make,
    new,
    random_like,
    results_and_gradients,
)


def oracle_both_ways(layer, inputs, carry, mask=None, resets=None):
    forward = oracle.run(layer.forward_rnn.cell, inputs, carry[0], mask, resets)
    backward = oracle.run(layer.backward_rnn.cell, inputs, carry[1], mask, resets, reverse=True)
    return (forward[0], backward[0]), (forward[1], backward[1])


def zero_carry(layer):
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: layer(INPUTS, return_carry=True))[0])


@across_engines
def test_bidirectional_stack_equals_rows_run_alone(engine):
    cells = make("gru_before", 2 * HIDDEN, seed=2), make("full_lstm", seed=3, in_features=HIDDEN)
    model = jaxrnn.StackedRNN([both_ways(), jaxrnn.RNN(jaxrnn.MultiRNNCell(cells))])
    carry = random_like(zero_carry(model))

    def run(model, inputs, carry):
        steps = {"mask": HOLES, "resets": RESETS, "engine": engine}
        return model(inputs, initial_carry=carry, return_carry=True, **steps)

    def alone(model, inputs, carry):
        first, pair = oracle_both_ways(model.layers[0], inputs, carry[0], HOLES, RESETS)
        finals, outputs = [first], np.concatenate(pair, -1)
        for cell, start in zip(model.layers[1].cell.cells, carry[1], strict=True):
            final, outputs = oracle.run(cell, outputs, start, HOLES, RESETS)
            finals.append(final)
        return finals, outputs

    found = results_and_gradients(run, model, poisoned(INPUTS, HOLES), carry)
    oracle.assert_matches(alone, (model, INPUTS, carry), *found)


@pytest.mark.parametrize(
    ("merge_fn", "expected"),
    [
        ("concat", lambda a, b: np.concatenate([a, b], -1)),
        ("sum", np.add),
        ("mul", np.multiply),
        ("average", lambda a, b: (a + b) / 2),
        ("pair", lambda a, b: (a, b)),
    ],
)
def test_merges(merge_fn, expected):
    layer = both_ways(merge_fn=merge_fn)
    pair = oracle_both_ways(layer, INPUTS, zero_carry(layer), WITHIN)[1]
    assert_close(layer(INPUTS, seq_lengths=LENGTHS), expected(*pair))


def test_merge_function_that_is_singular_at_zero():
    layer = both_ways(merge_fn=lambda a, b: a / jnp.sqrt((b * b).sum(-1, keepdims=True)))

    def alone(layer):
        a, b = oracle_both_ways(layer, INPUTS, zero_carry(both_ways()), WITHIN)[1]
        return a / np.where(WITHIN[..., None], np.linalg.norm(b, axis=-1, keepdims=True), 1)

    found = results_and_gradients(lambda layer: layer(INPUTS, seq_lengths=LENGTHS), layer)
    oracle.assert_matches(alone, (layer,), *found)


def test_stack_follows_a_layer_that_reorders_the_steps():
    first, second = jaxrnn.RNN(make("gru"), reverse=True), jaxrnn.RNN(make("gru", HIDDEN))
    found = jaxrnn.StackedRNN([first, second])(INPUTS, mask=HOLES, resets=RESETS)
    cells = jaxrnn.MultiRNNCell([first.cell, second.cell])
    assert_close(found, jaxrnn.RNN(cells, reverse=True)(INPUTS, mask=HOLES, resets=RESETS))


def test_nested_stack_follows_reordered_steps_too():
    first, second = jaxrnn.RNN(make("gru"), reverse=True), jaxrnn.RNN(make("gru", HIDDEN))
    nested = jaxrnn.StackedRNN([jaxrnn.StackedRNN([first]), second])
    assert_close(nested(INPUTS, mask=HOLES), jaxrnn.StackedRNN([first, second])(INPUTS, mask=HOLES))


@pytest.mark.parametrize("keep_order", [False, True])
def test_reversing_a_stack(keep_order):
    cells = make("gru"), make("gru", HIDDEN)
    options = {"seq_lengths": LENGTHS, "reverse": True, "keep_order": keep_order}
    found = jaxrnn.StackedRNN(map(jaxrnn.RNN, cells))(INPUTS, **options)
    assert_close(found, jaxrnn.RNN(jaxrnn.MultiRNNCell(cells))(INPUTS, **options))


def test_time_major():
    model = jaxrnn.StackedRNN([both_ways()], return_carry=True)
    carry, outputs = model(INPUTS.swapaxes(0, 1), mask=HOLES.T, resets=RESETS.T, time_major=True)
    assert_close((carry, outputs.swapaxes(0, 1)), model(INPUTS, mask=HOLES, resets=RESETS))


@pytest.mark.parametrize("kind", [nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell])
def test_flax_cells_give_what_flax_gives(kind):
    cell = new(kind)
    options = {"seq_lengths": jnp.array([7, 3, 1, 5]), "reverse": True, "return_carry": True}
    carry, outputs = nnx.RNN(cell)(INPUTS, **options)
    valid = np.arange(STEPS) < options["seq_lengths"][:, None]
    assert_close(jaxrnn.RNN(cell)(INPUTS, **options), (carry, outputs * valid[..., None]))


def test_inside_a_linen_model_with_dropout():
    def build(*, rngs):
        cell = jaxrnn.GRUCell(FEATURES, HIDDEN, rngs=rngs)
        return jaxrnn.RNN(jaxrnn.DropoutWrapper(cell, output_rate=0.5))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return nnx.bridge.ToLinen(build)(inputs, rngs=self.make_rng("dropout"))

    variables = Model().init({"params": jax.random.key(0), "dropout": jax.random.key(1)}, INPUTS)
    apply = jax.jit(
        lambda v, seed: Model().apply(v, INPUTS, rngs={"dropout": jax.random.key(seed)})
    )
    a, b = apply(variables, 1), apply(variables, 2)
    kept = (a != 0) & (b != 0)
    assert 0.1 < kept.mean() < 0.4
    assert_close(a[kept], b[kept])


def test_mistakes_in_building_and_calling():
    with pytest.raises(TypeError, match=r"Wrap the cell as jaxrnn.RNN"):
        jaxrnn.Bidirectional(make("gru"), make("gru"))
    with pytest.raises(TypeError, match="is not a cell"):
        jaxrnn.RNN(both_ways())
    with pytest.raises(ValueError, match="Unknown merge_fn 'ave'"):
        both_ways(merge_fn="ave")
    with pytest.raises(ValueError, match="disagree on time_major"):
        jaxrnn.StackedRNN([both_ways(), both_ways(time_major=True)])
    with pytest.raises(ValueError, match="tuple of 2 carries"):
        both_ways()(INPUTS, initial_carry=jnp.zeros((BATCH, HIDDEN)))
    with pytest.raises(TypeError, match="lengths"):
        both_ways()(INPUTS, lengths=LENGTHS)
