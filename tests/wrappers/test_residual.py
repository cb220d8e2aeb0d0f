import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from tests import oracle
from tests.sequences.batch import HOLES, INPUTS, poisoned
from tests.sequences.cells import Echo, Identity
from tests.support import (
    FEATURES,
    across_engines,
    assert_close,
    compiled_gradients,
    make,
    random_carry,
)


def singular(inputs, outputs):
    return inputs[..., :2] / (outputs * outputs).sum(-1, keepdims=True) ** 0.5


@across_engines
@pytest.mark.parametrize("residual_fn", [None, singular])
def test_values_and_gradients_with_poisoned_padding(residual_fn, engine):
    def run(cell, inputs, carry):
        wrapped = jaxrnn.ResidualWrapper(cell, residual_fn=residual_fn)
        return jaxrnn.dynamic_rnn(wrapped, inputs, initial_carry=carry, mask=HOLES, engine=engine)

    def alone(cell, inputs, carry):
        carry, outputs = oracle.run(cell, inputs, carry, HOLES)
        live = HOLES[..., None]
        return carry, live * (residual_fn or np.add)(inputs, np.where(live, outputs, 1))

    cell = make("lstm", hidden=FEATURES)
    carry = random_carry(cell, INPUTS)
    found = compiled_gradients(run, cell, poisoned(INPUTS, HOLES), carry)
    oracle.assert_matches(alone, (cell, INPUTS, carry), *found)


def test_adds_leaf_by_leaf():
    inputs = {"a": INPUTS, "b": INPUTS[..., :1]}
    outputs = jaxrnn.RNN(jaxrnn.ResidualWrapper(Identity()))(inputs)
    assert_close(outputs, {name: 2 * leaf for name, leaf in inputs.items()})


@pytest.mark.parametrize("shape", [(), (FEATURES,)])
def test_function_that_reads_a_parameter_from_elsewhere_sees_its_updates(shape):
    gain = nnx.Param(jnp.zeros(shape))
    layer = jaxrnn.RNN(
        jaxrnn.ResidualWrapper(Identity(), residual_fn=lambda x, y: gain[...] * x + y)
    )
    for factor in (1, 2):
        gain[...] = jnp.full(shape, float(factor))
        assert_close(layer(INPUTS), (factor + 1) * INPUTS)


def test_function_with_state_of_its_own_runs_once_per_step():
    class Counter(nnx.Module):
        def __init__(self):
            self.count = nnx.BatchStat(jnp.array(0.0))

        def __call__(self, inputs, outputs):
            self.count[...] += 1
            return 0 * outputs + self.count[...]

    outputs = jaxrnn.RNN(jaxrnn.ResidualWrapper(Identity(), residual_fn=Counter()))(INPUTS)
    assert outputs[0, :, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]


@across_engines
def test_mismatch_shows_both_sides(engine):
    with pytest.raises(ValueError, match=r"\(4, 3\) to outputs of shape \(4, 1\)"):
        jaxrnn.RNN(jaxrnn.ResidualWrapper(make("gru", hidden=1)), engine=engine)(INPUTS)
    with pytest.raises(ValueError, match=r"\(4, 3\) to outputs of shape \{'carry'"):
        jaxrnn.RNN(jaxrnn.ResidualWrapper(Echo()), engine=engine)(INPUTS)
