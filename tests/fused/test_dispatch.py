"""Which engine a call gets, and what `which_engine` and the errors say about it."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxrnn
from tests.fused.simulation import kernels_in, needs_mosaic, on_gpu
from tests.sequences.batch import INPUTS
from tests.support import FEATURES, assert_close, make, new

OBSTACLES = {
    "one recurrent product": lambda: make("gru_before"),
    "no projection": lambda: make("lstm", projection_features=2),
    "no peepholes": lambda: make("lstm", use_peepholes=True),
    "not 'relu'": lambda: make("simple", activation_fn="relu"),
    "not 'tanh'": lambda: make("gru", gate_fn="tanh"),
    "not at precision highest": lambda: make("lstm", precision="highest"),
    "at most 1024 units": lambda: make("simple", hidden=1025),
    "only built-in cells": lambda: new(nnx.GRUCell),
    "state_filter": lambda: jaxrnn.DropoutWrapper(
        make("gru"), state_rate=0.1, state_filter=lambda _: True
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_fused_raises_the_reason_for_which_auto_takes_another_engine(reason):
    layer, key = jaxrnn.RNN(OBSTACLES[reason]()), jax.random.key(0)
    with pytest.raises(ValueError, match=f"engine='fused' cannot run .*{reason}.*engine='auto'"):
        layer(INPUTS, engine="fused", rngs=key)
    with on_gpu():
        (choice,) = jaxrnn.which_engine(layer, INPUTS, rngs=key)
    assert choice.engine != "fused" and reason in choice.reason


def test_fused_raises_for_what_surrounds_the_call():
    layer = jaxrnn.RNN(make("lstm"), engine="fused")
    with pytest.raises(ValueError, match=r"LSTMCell\(3, 5\).*needs an NVIDIA GPU, not tpu"):
        jax.export.export(jax.jit(layer), platforms=["tpu"])(INPUTS)
    with on_gpu(generation=8), pytest.raises(ValueError, match="compute capability 9"):
        kernels_in(layer, INPUTS)
    with jax.default_matmul_precision("float32"), pytest.raises(ValueError, match="precision"):
        layer(INPUTS)
    with jax.enable_x64(), pytest.raises(ValueError, match="float32, bfloat16 or float16"):
        layer(INPUTS.astype("float64"))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, t, {FEATURES}"), jnp.float32)
    with pytest.raises(ValueError, match="symbolic"):
        jax.export.export(jax.jit(layer), platforms=["cuda"])(symbolic)
    with pytest.raises(ValueError, match="rows"):
        jax.eval_shape(layer, jax.ShapeDtypeStruct((2**30, 2, FEATURES), jnp.float32))


@pytest.mark.skipif(not needs_mosaic.args[0], reason="for releases that cannot lower the kernel")
def test_an_older_jax_keeps_working():
    with pytest.raises(ValueError, match=r"jax 0\.11\.2 or later"):
        kernels_in(jaxrnn.RNN(make("gru"), engine="fused"), INPUTS)
    with on_gpu():
        assert kernels_in(jaxrnn.RNN(make("gru")), INPUTS) == 0


def test_auto_takes_no_kernel_that_has_not_been_proven():
    layer = jaxrnn.RNN(make("gru"))
    assert kernels_in(layer, INPUTS) == 0
    for gpu in on_gpu(widths=range(6, 513)), on_gpu(generation=10):
        with gpu:
            assert "not been measured" in jaxrnn.which_engine(layer, INPUTS)[0].reason
            assert kernels_in(layer, INPUTS) == 0


@needs_mosaic
def test_auto_chooses_when_lowering():
    layer = jaxrnn.RNN(make("simple"))
    with on_gpu():
        assert kernels_in(layer, INPUTS) == 1
        assert kernels_in(lambda x: layer(x, engine="scan"), INPUTS) == 0
        for platforms in ["cuda"], ["cpu", "cuda", "tpu"]:
            exported = jax.export.export(jax.jit(layer), platforms=platforms)(INPUTS)
            assert "mosaic_gpu" not in exported.mlir_module()
        assert_close(exported.call(INPUTS), layer(INPUTS, engine="reference"), 2e-3)


@needs_mosaic
def test_alike_directions_share_a_launch():
    def both(backward):
        return jaxrnn.Bidirectional(jaxrnn.RNN(make("simple")), jaxrnn.RNN(backward))

    assert kernels_in(lambda x: both(make("simple", seed=1))(x, engine="fused"), INPUTS) == 1
    assert kernels_in(lambda x: both(make("simple", hidden=2))(x, engine="fused"), INPUTS) == 2


def test_which_engine_sees_through_jit_and_changes_nothing():
    cells = jaxrnn.DropoutWrapper(make("lstm"), output_rate=0.5), new(nnx.GRUCell, 5)
    layer, rngs = jaxrnn.RNN(jaxrnn.MultiRNNCell(cells), engine="scan"), nnx.Rngs(0)
    step = nnx.jit(lambda layer, inputs, rngs: layer(inputs, rngs=rngs))
    step(layer, INPUTS, rngs)
    assert jaxrnn.which_engine(step, layer, INPUTS, rngs) == [
        ("LSTMCell(3, 5)", "scan", "it was asked for"),
        ("GRUCell", "reference", "only built-in cells have faster engines"),
    ]
    assert rngs.default.count[...] == 1


def test_which_engine_of_a_step_that_returns_nothing():
    def step(layer):
        nnx.update(layer, nnx.grad(lambda layer: layer(INPUTS).sum())(layer))

    with on_gpu():
        (choice,) = jaxrnn.which_engine(step, jaxrnn.RNN(make("simple")))
    assert choice.engine == "scan" and "not cpu" in choice.reason


def test_a_layer_that_asks_for_the_kernel_can_be_saved_anywhere(tmp_path):
    layer = jaxrnn.RNN(make("gru"), engine="fused")
    jaxrnn.save(layer, tmp_path / "layer.safetensors")
    loaded = jaxrnn.load(tmp_path / "layer.safetensors")
    assert loaded.engine == "fused"
    assert_close(loaded(INPUTS, engine="scan"), layer(INPUTS, engine="scan"))
