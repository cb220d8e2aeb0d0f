"""Users' own Flax models, whose structure is found by tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import interop
import jaxrnn
from interop.describe import subject_of
from tests.interop.export.modules import LENGTHS, assert_close, both, lstm, randomised, simple

TOKENS = np.random.default_rng(0).integers(1, 11, (4, 6)).astype(np.int32)
FILLED = np.maximum(LENGTHS, 1)


class Tagger(nnx.Module):
    """Its attributes are in no useful order, two have one shape, and one is never called."""

    def __init__(self, body=None):
        rngs = nnx.Rngs(0)
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.unused = nnx.Linear(4, 4, rngs=rngs)
        self.rnn = both(lstm(4, 2), lstm(4, 2))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.LayerNorm(4, rngs=rngs)
        self.embed = nnx.Embed(11, 4, rngs=rngs)
        self.body = body

    def __call__(self, tokens, seq_lengths=None):
        if self.body is not None:
            return self.body(self, self.embed(tokens), seq_lengths)
        return self.head(self.dropout(self.rnn(self.embed(tokens), seq_lengths=seq_lengths)))


def classifier(model, x, lengths):
    (forward, backward), y = model.rnn(2.5 * x, seq_lengths=lengths, return_carry=True)
    last = y[jnp.arange(len(y)), lengths - 1]
    final = model.head(jnp.concatenate([backward.h, forward.c], -1))
    mean = y.sum(1) / lengths[:, None]
    ends = jnp.hstack([last[:, :2], y[:, 0, 2:]])
    return model.embed.attend(model.norm(x + y)), nnx.gelu(final), jnp.hstack([mean, last, ends])


def test_embed_rnn_linear_becomes_native_keras_layers(tmp_path):
    keras = pytest.importorskip("keras")
    model = randomised(Tagger())
    model.train()
    interop.export(model, tmp_path / "model.keras")
    assert not model.dropout.deterministic
    model.eval()
    loaded = keras.models.load_model(tmp_path / "model.keras")
    classes = [type(layer).__name__ for layer in loaded.layers[1:]]
    assert classes == ["Embedding", "Bidirectional", "Dense"]
    assert_close(loaded(TOKENS), model(TOKENS))


def test_what_lies_between_the_layers_is_exported_too(tmp_path):
    package = pytest.importorskip("tf_keras")
    model, path = randomised(Tagger(classifier)), tmp_path / "model.h5"
    interop.export(model, path, lengths=True)
    expected = model(TOKENS, FILLED)
    assert_close(list(package.models.load_model(path)([TOKENS, FILLED])), expected)
    assert_close(interop.load(path)(TOKENS, FILLED), expected)


def test_padding_ids_and_a_carry_from_an_encoder():
    pytest.importorskip("keras")

    class Translator(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(11, 3, rngs=nnx.Rngs(0))
            self.encoder, self.decoder = jaxrnn.RNN(lstm()), jaxrnn.RNN(lstm())

        def __call__(self, source, target):
            carry, _ = self.encoder(self.embed(source), mask=source > 0, return_carry=True)
            return jax.nn.softmax(self.decoder(self.embed(target), initial_carry=carry)[:, -1])

    model, source = randomised(Translator()), TOKENS * (TOKENS % 3 > 0)
    with pytest.raises(interop.InteropError, match=r"'target'.*example="):
        interop.to_keras(model)
    converted = interop.to_keras(model, example=(TOKENS, TOKENS))
    assert_close(converted([source, TOKENS[:, :4]]), model(source, TOKENS[:, :4]))


@pytest.mark.parametrize(
    "body",
    [
        lambda model, x, _: model.head(jnp.clip(x, -50, 50)),  # No ordinary value reaches it.
        lambda model, x, _: model.head(x[:, :512]),
        lambda model, x, _: model.head(x[:, ::-1]),
        lambda model, x, _: model.head(x) + 1e-3,
    ],
)
def test_a_computation_that_is_not_understood_is_not_guessed(body):
    subject = subject_of(Tagger(body))
    with pytest.raises(interop.UnsupportedError, match="SavedModel"):
        subject.graph()


def test_any_other_module_reaches_a_saved_model(tmp_path):
    tf = pytest.importorskip("tensorflow")

    class Odd(nnx.Module):
        def __init__(self):
            self.cell = simple(4, activation_fn=jnp.sin)
            self.embed = nnx.Embed(11, 4, rngs=nnx.Rngs(0))

        def __call__(self, tokens, lengths):
            _, y = jaxrnn.dynamic_rnn(self.cell, self.embed(tokens), seq_lengths=lengths)
            return jnp.cumsum(y, 1)

    model = randomised(Odd())
    assert "jax2tf" in interop.export(model, tmp_path / "odd").notes[0]
    loaded = tf.saved_model.load(str(tmp_path / "odd"))
    assert_close(loaded.serve(TOKENS, LENGTHS), model(TOKENS, LENGTHS))


def test_a_flax_sequential_of_features_is_described_in_the_order_of_its_calls():
    rngs = nnx.Rngs(0)
    parts = nnx.Conv(2, 3, 2, padding="CAUSAL", rngs=rngs), nnx.relu, jaxrnn.RNN(simple())
    graph = subject_of(nnx.Sequential(*parts, nnx.BatchNorm(5, rngs=rngs))).graph()
    assert [one.kind for one in graph.operations()] == ["conv", "activation", "layer", "batch_norm"]
    assert graph.inputs[0].shape == (None, None, 2)


def test_a_state_dict_loads_into_the_same_model_in_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    model = randomised(Tagger())
    interop.export(model, tmp_path / "model.pt")
    twin = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Embedding(11, 4),
            "rnn": torch.nn.LSTM(4, 2, batch_first=True, bidirectional=True),
            "head": torch.nn.Linear(4, 4),
        }
    )
    twin.load_state_dict(torch.load(tmp_path / "model.pt"))
    outputs = twin.head(twin.rnn(twin.embed(torch.tensor(TOKENS)))[0])
    assert_close(outputs.detach(), model(TOKENS))


def test_a_model_that_reads_flaxs_padded_outputs_reaches_a_saved_model(tmp_path):
    tf = pytest.importorskip("tensorflow")

    class Pooled(nnx.Module):
        def __init__(self):
            self.rnn = nnx.RNN(nnx.SimpleCell(3, 2, rngs=nnx.Rngs(0)))

        def __call__(self, x, lengths):
            return self.rnn(x, seq_lengths=lengths).mean(1)

    model, x = Pooled(), np.random.default_rng(0).standard_normal((4, 6, 3)).astype("f4")
    loaded = tf.saved_model.load(str(interop.export(model, tmp_path / "saved").path))
    assert_close(loaded.serve(x, FILLED), model(x, FILLED))
