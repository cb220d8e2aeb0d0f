"""`from_flax` against Flax itself."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import interop
from interop._errors import InteropError, UnsupportedError
from tests.interop.readers._comparing import BATCH, FEATURES, INPUTS, random
from tests.support import assert_close, random_like, randomized

CELLS = [
    ("LSTMCell", {"gate_fn": jax.nn.hard_sigmoid}),
    ("OptimizedLSTMCell", {"activation_fn": jnp.sin}),
    ("GRUCell", {}),
    ("SimpleCell", {"residual": True}),
]


def nnx_cell(name, **options):
    cell = nnx.eval_shape(lambda: getattr(nnx, name)(FEATURES, 6, rngs=nnx.Rngs(0), **options))
    return randomized(cell)


def linen_variables(module, *arguments):
    return random_like(jax.eval_shape(module.init, jax.random.key(0), *arguments))


def carry_of(name):
    return (random(BATCH, 6), random(BATCH, 6, seed=1)) if "LSTM" in name else random(BATCH, 6)


@pytest.mark.parametrize(("name", "options"), CELLS)
def test_cells(name, options):
    arguments = carry_of(name), INPUTS[:, 0]
    cell = nnx_cell(name, **options)
    assert_close(interop.from_flax(cell)(*arguments), cell(*arguments))
    cell = getattr(linen, name)(6, **options)
    variables = linen_variables(cell, *arguments)
    assert_close(interop.from_flax(cell, variables)(*arguments), cell.apply(variables, *arguments))


def test_an_rnn_keeps_its_options():
    rnn = nnx.RNN(nnx_cell("GRUCell"), time_major=True, return_carry=True, reverse=True)
    x, carry = INPUTS.swapaxes(0, 1), carry_of("GRUCell")
    assert_close(interop.from_flax(rnn)(x, initial_carry=carry), rnn(x, initial_carry=carry))


def test_compute_dtype_is_kept():
    cell = interop.from_flax(nnx_cell("GRUCell", dtype=jnp.bfloat16))
    assert (cell.dtype, cell.kernel.dtype) == (jnp.bfloat16, jnp.float32)


def test_bidirectional_with_a_shared_cell_and_a_merge_function():
    rnn = nnx.RNN(nnx_cell("SimpleCell"))
    both = nnx.Bidirectional(rnn, rnn, merge_fn=jnp.subtract)
    converted = interop.from_flax(both)
    assert converted.forward_rnn.cell is converted.backward_rnn.cell
    assert_close(converted(INPUTS), both(INPUTS))


def test_linen_bidirectional():
    both = linen.Bidirectional(linen.RNN(linen.GRUCell(6)), linen.RNN(linen.SimpleCell(2)))
    variables = linen_variables(both, INPUTS)
    converted = interop.from_flax(both, variables["params"])
    assert converted.merge_fn == "concat"
    assert_close(converted(INPUTS), both.apply(variables, INPUTS))


def test_refusals():
    class Mine(nnx.GRUCell):
        pass

    with pytest.raises(UnsupportedError, match="not Mine"):
        interop.from_flax(nnx.eval_shape(lambda: Mine(2, 3, rngs=nnx.Rngs(0))))
    with pytest.raises(InteropError, match="Pass its params"):
        interop.from_flax(linen.GRUCell(6))
    with pytest.raises(InteropError, match="lacks 'ir'"):
        interop.from_flax(linen.GRUCell(6), {"GRUCell_0": {}})
    with pytest.raises(UnsupportedError, match="carry_init"):
        interop.from_flax(linen.GRUCell(6, carry_init=linen.initializers.ones), {})
