"""Against cuDNN 9.19 on an H100: two bidirectional layers on a ragged batch."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrnn
from tests.support import across_engines, assert_close, new

RECORDED = np.load(Path(__file__).parents[1] / "data" / "cudnn_reference.npz")


def direction(kind, suffix):
    w, u, b_w, b_u = (
        RECORDED[f"{kind}:torch.{name}_{suffix}"].T
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    cell = new(jaxrnn.LSTMCell if kind == "lstm" else jaxrnn.CudnnCompatibleGRUCell, len(w), len(u))
    cell.kernel[...], cell.recurrent_kernel[...], cell.bias[...] = w, u, b_w + b_u
    if kind == "gru":
        cell.bias[-len(u) :], cell.hidden_bias[...] = b_w[-len(u) :], b_u[-len(u) :]
    return jaxrnn.RNN(cell)


@across_engines
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_matches_cudnn(kind, engine):
    model = jaxrnn.StackedRNN(
        jaxrnn.Bidirectional(direction(kind, f"l{i}"), direction(kind, f"l{i}_reverse"))
        for i in range(2)
    )
    options = {"seq_lengths": RECORDED[f"{kind}:lengths"], "return_carry": True, "engine": engine}
    outputs, pull, carry = jax.vjp(
        lambda x: model(x, **options)[::-1], RECORDED[f"{kind}:inputs"], has_aux=True
    )
    assert_close(outputs, RECORDED[f"{kind}:outputs"])
    assert_close(pull(RECORDED[f"{kind}:cotangent"]), RECORDED[f"{kind}:input_gradient"])
    leaves = np.stack(jax.tree.leaves(carry))
    assert_close(leaves[1::2] if kind == "lstm" else leaves, RECORDED[f"{kind}:final_h"])
    if kind == "lstm":
        assert_close(leaves[::2], RECORDED["lstm:final_c"])
