"""`from_cudnn` against buffers and outputs of real cuDNN."""

from pathlib import Path

import jax
import numpy as np
import pytest

import interop
import jaxrnn
from interop._errors import InteropError
from interop.readers.cudnn import buffer_layout
from tests.interop.readers._comparing import assert_close

SIZES = {"in_features": 5, "hidden_features": 7, "num_layers": 2, "bidirectional": True}


def reference(kind):
    with np.load(Path(__file__).parents[2] / "data" / "cudnn_reference.npz") as file:
        return {key.removeprefix(f"{kind}:"): file[key] for key in file if key.startswith(kind)}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_outputs_states_and_gradients(kind):
    real = reference(kind)
    layers = interop.from_cudnn(real["buffer"], kind=kind, **SIZES)
    assert isinstance(layers, jaxrnn.StackedRNN)

    def loss(inputs):
        carry, outputs = layers(inputs, seq_lengths=real["lengths"], return_carry=True)
        return (outputs * real["cotangent"]).sum(), (jax.tree.leaves(carry), outputs)

    gradient, (carry, outputs) = jax.jit(jax.grad(loss, has_aux=True))(real["inputs"])
    states = [real[name] for name in ("final_c", "final_h") if name in real]
    assert_close(outputs, real["outputs"])
    assert_close(carry, [state[at] for at in range(4) for state in states])
    assert_close(gradient, real["input_gradient"])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_layout_is_that_of_the_real_buffer(kind):
    real = reference(kind)
    pieces = [real[f"torch.{name}"].ravel() for name, _ in buffer_layout(kind, **SIZES)]
    np.testing.assert_array_equal(np.concatenate(pieces), real["buffer"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "gru"}, r"shape \(2072,\).* need \(1554,\)"),
        ({"kind": "LSTM"}, "'lstm' or 'gru'"),
        ({"num_layers": 0}, "positive"),
        ({"num_layers": 10**12}, "limit"),
    ],
)
def test_wrong_sizes(change, message):
    with pytest.raises(InteropError, match=message):
        interop.from_cudnn(np.zeros(2072), **({"kind": "lstm"} | SIZES | change))
