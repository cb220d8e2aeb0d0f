"""`from_cudnn` against buffers and outputs of real cuDNN."""

import jax
import numpy as np
import pytest

import interop
import jaxrnn
from interop._cudnn_layout import buffer_layout
from interop._errors import InteropError
from tests.interop.references import CUDNN_SIZES, cudnn_reference
from tests.support import assert_close


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_outputs_states_and_gradients(kind):
    real = cudnn_reference(kind)
    layers = interop.from_cudnn(real["buffer"], kind=kind, **CUDNN_SIZES)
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
    real = cudnn_reference(kind)
    pieces = [real[f"torch.{name}"].ravel() for name, _ in buffer_layout(kind, **CUDNN_SIZES)]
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
        interop.from_cudnn(np.zeros(2072), **({"kind": "lstm"} | CUDNN_SIZES | change))
