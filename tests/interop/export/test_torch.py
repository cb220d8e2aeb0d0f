"""PyTorch's modules and state dicts, and cuDNN's buffer."""

import numpy as np
import pytest

import interop
from jaxrnn import RNN, MultiRNNCell, ResidualWrapper
from tests.interop.export.modules import (
    INPUTS,
    LENGTHS,
    assert_close,
    both,
    gru,
    lstm,
    outputs_of,
    randomised,
    simple,
    stack,
)
from tests.interop.references import CUDNN_SIZES, cudnn_reference

CASES = {
    "projected towers": (
        lambda: both(
            *(MultiRNNCell([lstm(d, projection_features=2) for d in (3, 2)]) for _ in range(2))
        ),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
    ),
    "one bias": (lambda: stack(gru(), gru(5, use_bias=False)), ("GRU", {"num_layers": 2})),
    "relu": (
        lambda: simple(activation_fn="relu", use_bias=False),
        ("RNN", {"nonlinearity": "relu", "bias": False}),
    ),
}


def run_packed(module, inputs, lengths):
    torch = pytest.importorskip("torch")
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_padded_sequence(torch.tensor(inputs), lengths, True, enforce_sorted=False)
    return rnn.pad_packed_sequence(module(packed)[0], batch_first=True)[0].detach()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_pytorch_gives_our_outputs_and_the_file_loads_back(name, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    make, (class_name, options) = CASES[name]
    module, lengths = randomised(make()), np.maximum(LENGTHS, 1)
    expected = outputs_of(module, lengths=lengths)
    interop.export(module, path := tmp_path / "model.safetensors", format="torch")
    theirs = getattr(torch.nn, class_name)(3, 5, **options)
    theirs.load_state_dict(load_file(path))
    assert_close(run_packed(theirs, INPUTS, lengths), expected)
    assert_close(run_packed(interop.to_torch(module), INPUTS, lengths), expected)
    assert_close(outputs_of(interop.load(path).layers["rnn"], lengths=lengths), expected)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_buffer_has_the_layout_and_outputs_of_real_cudnn(kind):
    reference = cudnn_reference(kind)
    real = reference["buffer"]
    buffer = interop.to_cudnn(interop.from_cudnn(real, kind=kind, **CUDNN_SIZES))
    gates = 4 if kind == "lstm" else 3
    matrices = real.size - 8 * gates * 7
    assert buffer.dtype == real.dtype
    np.testing.assert_array_equal(buffer[:matrices], real[:matrices])
    ours, theirs = (flat[matrices:].reshape(4, 2, gates, 7) for flat in (buffer, real))
    np.testing.assert_allclose(ours.sum(1), theirs.sum(1), atol=1e-6)
    if kind == "gru":  # The reset gate scales one of the candidate's biases.
        np.testing.assert_array_equal(ours[:, :, 2], theirs[:, :, 2])
    again = interop.from_cudnn(buffer, kind=kind, **CUDNN_SIZES)
    inputs, lengths, outputs = (reference[key] for key in ("inputs", "lengths", "outputs"))
    assert_close(outputs_of(again, inputs, lengths), outputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gru(reset_after=False), "cuDNN .*resets before.*Keras"),
        (lambda: lstm(use_peepholes=True), "peepholes.*TF1"),
        (lambda: lstm(gate_fn="hard_sigmoid_keras2"), "gate_fn"),
        (lambda: gru(activation_fn="relu"), "activation_fn"),
        (lambda: stack(lstm(), gru(5)), "differ in kind"),
        (lambda: stack(gru(), gru(5, 4)), "width"),
        (lambda: ResidualWrapper(gru(5)), "ResidualWrapper"),
        (lambda: RNN(gru(), reverse=True), "backwards"),
        (lambda: both(gru(), gru(), merge_fn="sum"), "merge_fn='sum'"),
        (simple, "PyTorch"),
    ],
)
def test_what_cudnn_cannot_express_is_refused(make, message):
    with pytest.raises(interop.UnsupportedError, match=message):
        interop.to_cudnn(make())
