"""Cells and layers in Keras 3 and Keras 2."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import interop
import jaxrnn
from jaxrnn import RNN, DropoutWrapper, MultiRNNCell, ResidualWrapper
from tests.interop.export.modules import (
    INPUTS,
    LENGTHS,
    MASK,
    assert_close,
    both,
    gru,
    lstm,
    outputs_of,
    randomised,
    simple,
    stack,
)

keras = pytest.importorskip("keras")
tf_keras = pytest.importorskip("tf_keras")
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

PACKAGES = {".keras": keras, ".h5": tf_keras}
MODULES = {
    # Each generation has to rescale the gates of the other's hard sigmoid.
    "every cell": lambda: MultiRNNCell(
        [
            lstm(gate_fn="hard_sigmoid_keras2"),
            DropoutWrapper(gru(5, 4, gate_fn="hard_sigmoid_keras3"), output_rate=0.5),
            ResidualWrapper(gru(4, 4, reset_after=False, activation_fn="hard_sigmoid_keras2")),
            simple(4, 2, activation_fn=lambda x: nnx.silu(x), use_bias=False),
        ]
    ),
    "directions": lambda: stack(
        RNN(simple(), reverse=True),
        both(simple(5, 4), simple(5, 2, use_bias=False)),
        both(simple(6, 4), lstm(6, 4), merge_fn="average"),
    ),
}


def run(model, inputs, mask=None):
    tensor = keras.ops.convert_to_tensor
    return model(tensor(inputs), mask=None if mask is None else tensor(mask))


@pytest.mark.parametrize("suffix", PACKAGES)
@pytest.mark.parametrize("name", MODULES)
def test_keras_gives_our_outputs_and_the_file_loads_back(name, suffix, tmp_path):
    module, path = randomised(MODULES[name]()), tmp_path / f"modèle 1{suffix}"
    report = interop.export(module, path)
    expected = outputs_of(module)
    garbage = np.where(MASK[..., None], INPUTS, 1e3)
    assert_close(run(PACKAGES[suffix].models.load_model(path), garbage, MASK), expected)
    assert_close(interop.load(path)(garbage, mask=MASK), expected)
    assert report.largest_difference < 1e-5 and str(path) in str(report)


def test_a_fresh_process_opens_the_file_without_jaxrnn(tmp_path):
    module = randomised(stack(both(lstm(), lstm()), gru(10)))
    interop.export(module, tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", inputs=INPUTS, mask=MASK, outputs=outputs_of(module))
    program = """
import sys
sys.modules["jaxrnn"] = sys.modules["interop"] = None
import keras, numpy as np
data, tensor = np.load("data.npz"), keras.ops.convert_to_tensor
model = keras.models.load_model("model.keras")
outputs = model(tensor(data["inputs"]), mask=tensor(data["mask"]))
np.testing.assert_allclose(outputs, data["outputs"], atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)


def test_a_plain_layer_is_one_native_layer_that_cudnn_can_run():
    model = interop.to_keras(randomised(jaxrnn.CudnnCompatibleGRUCell(3, 5, rngs=nnx.Rngs(0))))
    (layer,) = model.layers[1:]
    config = layer.get_config()
    assert type(layer) is keras.layers.GRU and config["reset_after"]
    assert (config["activation"], config["recurrent_activation"]) == ("tanh", "sigmoid")


def test_lengths_become_an_input_and_the_carry_comes_in_keras_order():
    layer = randomised(RNN(lstm(), time_major=True, return_carry=True))
    inputs = INPUTS.swapaxes(0, 1)
    carry, outputs = layer(inputs, seq_lengths=LENGTHS)
    model = interop.to_keras(layer, lengths=True)
    assert_close(list(model([inputs, LENGTHS])), [outputs, carry.h, carry.c])


def test_flax_cells_and_16_bit_weights_export_in_float32(tmp_path):
    cell = randomised(
        nnx.GRUCell(
            3,
            5,
            param_dtype="bfloat16",
            recurrent_kernel_init=nnx.initializers.zeros,
            rngs=nnx.Rngs(0),
        )
    )
    report = interop.export(cell, tmp_path / "model.keras")
    assert "16-bit" in report.notes[0]
    assert_close(interop.load(report.path)(INPUTS, mask=MASK), outputs_of(cell))


def test_float64_stays_float64():
    with jax.enable_x64():
        cell, inputs = randomised(simple(param_dtype="float64")), INPUTS.astype("f8")
        outputs = run(interop.to_keras(cell, generation=2), inputs, MASK)
        np.testing.assert_allclose(outputs, outputs_of(cell, inputs), atol=1e-12, rtol=0)


@settings(max_examples=2)
@given(st.sampled_from([simple, gru]), st.sampled_from(jaxrnn.activations.NAMES), st.booleans())
def test_any_named_activation_and_order(make, activation, keep_order):
    cell = make(activation_fn="tanh" if activation == "exponential" else activation)
    layer = randomised(RNN(cell, reverse=True, keep_order=keep_order))
    holes = MASK[:, ::-1] ^ (np.arange(6) == 3)
    assert_close(run(interop.to_keras(layer), INPUTS, holes), layer(INPUTS, mask=holes))


@pytest.mark.parametrize(
    ("make", "suffix", "message"),
    [
        (lambda: lstm(use_peepholes=True), ".keras", "Keras 3 .*peepholes.*SavedModel"),
        (lambda: lstm(projection_features=2), ".h5", "Keras 2 .*projection.*TF1 checkpoint"),
        (lambda: lstm(cell_clip=1.0), ".keras", "cell_clip"),
        (lambda: lstm(activation_fn="hard_sigmoid_keras2"), ".keras", "hard_sigmoid_keras2"),
        (lambda: gru(activation_fn="hard_tanh"), ".h5", "hard_tanh.*Keras 3"),
        (lambda: gru(activation_fn=nnx.gelu), ".keras", "activation_fn.*SavedModel"),
        (
            lambda: ResidualWrapper(gru(5), residual_fn=lambda x, y: x * y),
            ".keras",
            "residual_fn.*SavedModel",
        ),
    ],
)
def test_what_keras_cannot_express_is_refused(make, suffix, message, tmp_path):
    with pytest.raises(interop.UnsupportedError, match=message):
        interop.export(make(), tmp_path / f"model{suffix}", lengths=False)
    assert not list(tmp_path.iterdir())
