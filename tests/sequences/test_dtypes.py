import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests import oracle
from tests.sequences.batch import INPUTS, LENGTHS, WITHIN
from tests.support import (
    CELLS,
    FEATURES,
    HIDDEN,
    across_engines,
    assert_close,
    make,
    random_carry,
    results_and_gradients,
    weighted_sum,
)

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-5, "float64": 1e-12}


@pytest.fixture
def strict_x64():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def typed_call(name, inputs, parameters, compute, carry):
    cell = make(name, dtype=compute, param_dtype=parameters)
    start = jax.tree.map(lambda a: a.astype(carry), random_carry(cell, INPUTS))
    return cell, jnp.asarray(INPUTS, inputs), start


@across_engines
@pytest.mark.usefixtures("strict_x64")
def test_every_mix_of_dtypes_traces(engine):
    # Every pair of the four choices occurs.
    for i, j in itertools.product(range(4), range(5)):
        compute, carry = [*DTYPES, None][j], DTYPES[(i + 2 * j + j // 2) % 4]
        arguments = typed_call(
            "full_lstm" if j % 2 else "gru", DTYPES[i], DTYPES[(i + j) % 4], compute, carry
        )

        def loss(cell, inputs, carry):
            outputs = jaxrnn.dynamic_rnn(cell, inputs, initial_carry=carry, engine=engine)[1]
            return weighted_sum(outputs), outputs

        gradients, outputs = jax.eval_shape(jax.grad(loss, (0, 1, 2), has_aux=True), *arguments)
        assert compute is None or outputs.dtype == compute
        assert [a.dtype for a in jax.tree.leaves(gradients)] == [
            a.dtype for a in jax.tree.leaves(arguments)
        ]


@pytest.mark.usefixtures("strict_x64")
def test_inference_in_16_bits_on_enough_rows_to_join_the_products():
    layer = jaxrnn.RNN(make("lstm", dtype=jnp.bfloat16))
    inputs = jnp.tile(INPUTS, (4, 1, 1))
    found, expected = (layer(inputs, engine=e).astype("float32") for e in ("scan", "reference"))
    assert_close(found, expected, 3e-2)


@across_engines
@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        ((jnp.float64, jnp.float32, None, jnp.float32), "float64"),
        ((jnp.float32, jnp.bfloat16, None, jnp.float16), "float32"),
        ((jnp.float32, jnp.float32, jnp.bfloat16, jnp.bfloat16), "bfloat16"),
        ((jnp.float16, jnp.float16, None, jnp.float32), "float16"),
    ],
)
def test_values_have_the_accuracy_of_the_compute_dtype(dtypes, result, engine):
    def run(cell, inputs, carry, engine=engine):
        options = {"initial_carry": carry, "seq_lengths": LENGTHS, "engine": engine}
        return jaxrnn.dynamic_rnn(cell, inputs, **options)

    with jax.enable_x64():
        arguments = typed_call("lstm", *dtypes)
        results, gradients = results_and_gradients(run, *arguments)
        assert results[1].dtype == result
        assert_close(results, oracle.run(*arguments, WITHIN), TOLERANCES[result])
        if engine == "scan":
            expected = results_and_gradients(lambda *a: run(*a, "reference"), *arguments)[1]
            narrowest = max(TOLERANCES[jnp.dtype(d or result).name] for d in dtypes)
            assert_close(gradients, expected, narrowest)


@across_engines
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_memory_accumulates_in_float32(dtype, engine):
    cell = make("lstm", dtype=dtype, param_dtype=dtype)
    cell.kernel[...], cell.recurrent_kernel[...] = (
        0 * cell.kernel[...],
        0 * cell.recurrent_kernel[...],
    )
    cell.bias[...] = jnp.repeat(jnp.array([30, 30, 0.01, 0], dtype), HIDDEN)
    start = jaxrnn.LSTMState(*jnp.zeros((2, 1, HIDDEN), dtype))
    inputs = jnp.zeros((1, 1000, FEATURES), dtype)
    carry, _ = jaxrnn.dynamic_rnn(cell, inputs, initial_carry=start, engine=engine)
    assert_close(carry.c, np.full((1, HIDDEN), 1000 * np.tanh(float(dtype(0.01)))), 1e-4)


@across_engines
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("by_context", [False, True])
def test_precision_reaches_every_product(name, by_context, engine):
    def loss(cell, inputs):
        with jax.default_matmul_precision("highest" if by_context else "default"):
            return jaxrnn.dynamic_rnn(cell, inputs, engine=engine)[1].sum()

    cell = make(name, precision=None if by_context else "highest")
    traced = jax.jit(jax.grad(loss, (0, 1))).trace(cell, INPUTS)
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(products) >= 6
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
