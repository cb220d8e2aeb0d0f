"""`interop.Model` as a module: transforms, training, carries, inputs and persistence."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import interop
import jaxrnn
from tests.interop.keras.helpers import (
    BATCH,
    FEATURES,
    PACKAGES,
    STEPS,
    VALID,
    VOCABULARY,
    content,
    keras_of,
    randomised,
    run_jitted,
    run_keras,
    save,
    sequences,
    tokens,
    vectors,
)
from tests.support import assert_close


@pytest.fixture(scope="module")
def source():
    keras = keras_of("tf_keras")
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.Embedding(
                VOCABULARY, FEATURES, mask_zero=True, input_length=STEPS, name="embed"
            ),
            layers.Dropout(0.5),
            layers.GRU(5, dropout=0.3, recurrent_dropout=0.4, name="values"),
            layers.BatchNormalization(momentum=0.5, name="train"),
            layers.Dense(2, name="head", trainable=False),
        ]
    )
    return randomised(model)


@pytest.fixture
def model(source):
    return interop.from_keras(source)


def test_gradients_match_tensorflow(source, model):
    tf = pytest.importorskip("tensorflow")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(source(tokens()) ** 2)
    layers = source.layers
    embeddings, recurrent, gamma = tape.gradient(
        loss, [layers[0].embeddings, layers[2].cell.recurrent_kernel, layers[3].gamma]
    )
    gradients = jax.jit(jax.grad(lambda model: (model(tokens()) ** 2).sum()))(model)
    assert_close(gradients.tensors["embed/embeddings"], tf.convert_to_tensor(embeddings))
    assert_close(gradients.tensors["train/gamma"], gamma)
    z, r, n = np.split(recurrent.numpy(), 3, -1)
    assert_close(gradients.layers["values"].cell.cell.recurrent_kernel[...], np.hstack([r, z, n]))


def test_plain_calls_match_keras_and_compile_once(source, model, caplog):
    assert_close(model(tokens()), source(tokens()))
    with jax.log_compiles():
        outputs = model(tokens(1))
    assert not [record for record in caplog.records if "Compiling" in record.message]
    for same in (tokens(1).tolist(), [tokens(1)], {"embed_input": tokens(1)[..., None]}):
        np.testing.assert_array_equal(model(same), outputs)
    assert list(model.layers) == ["values"]
    assert model.frozen == ["head"]


def test_exports_for_accelerators_with_free_batch_and_time(model):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time"), jnp.int32)
    exported = jax.export.export(jax.jit(lambda x: model(x)), platforms=["cuda", "tpu"])(shape)
    assert [str(size) for size in exported.out_avals[0].shape] == ["batch", "2"]


def test_config_builds_the_same_model_with_new_weights(model):
    fresh = jaxrnn.from_config(jaxrnn.get_config(model), rngs=nnx.Rngs(1))
    assert fresh.blueprint == model.blueprint
    kernel = fresh.tensors["head/kernel"]
    assert kernel.any()
    assert not np.allclose(kernel, model.tensors["head/kernel"])


def test_fine_tuning_drops_out_and_reaches_the_description(model):
    before = model.describe()
    model.train()
    with pytest.raises(ValueError, match="rngs="):
        model(tokens())

    @nnx.jit
    def step(model, rngs):
        def loss_of(model, rngs):
            return (model(tokens(), rngs=rngs) ** 2).mean()

        loss, gradients = nnx.value_and_grad(loss_of)(model, rngs)
        weights = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients))
        return loss

    losses = [step(nnx.clone(model), nnx.Rngs(seed)) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]
    step(model, nnx.Rngs(0))
    after = model.describe()
    wrapper = after.layers["values"].cell
    assert (wrapper.input_rate, wrapper.state_rate, wrapper.variational) == (0.3, 0.4, True)
    assert not np.allclose(wrapper.cell.kernel, before.layers["values"].cell.cell.kernel)
    for name in ("embed/embeddings", "train/moving_mean", "head/kernel"):
        assert not np.allclose(after.tensors[name], before.tensors[name])
    model.eval()
    np.testing.assert_array_equal(interop.Model(after)(tokens()), model(tokens()))


@pytest.mark.parametrize("package", PACKAGES)
def test_trainable_params_are_those_that_keras_trains(package):
    keras, options = keras_of(package), {"return_sequences": True}
    layers, x = keras.layers, keras.Input((STEPS, FEATURES))
    inner = keras.Sequential([keras.Input((STEPS, FEATURES)), layers.GRU(2, **options)])
    inner.trainable = False
    chained = [
        inner,
        layers.Bidirectional(layers.SimpleRNN(3, trainable=False, **options), name="cell"),
        layers.RNN(layers.SimpleRNNCell(4, trainable=False), name="values", **options),
        layers.TimeDistributed(layers.Dense(5), trainable=False),
        layers.SimpleRNN(7),
        layers.Dense(8, trainable=False, name="kernel"),
    ]
    source = keras.Sequential([x, *chained])
    model = interop.from_keras(source)
    trained = jax.tree.leaves(nnx.state(model, model.trainable_params))
    assert sorted(w.shape for w in trained) == sorted(
        tuple(w.shape) for w in source.trainable_weights
    )


def test_training_statistics_and_noise_match_keras():
    keras = keras_of("tf_keras")
    layers, x = keras.layers, keras.Input((STEPS, FEATURES))
    masked = layers.Masking()(x)
    norms = [layers.BatchNormalization(momentum=0.7, trainable=flag) for flag in (True, False)]
    noisy = [
        layers.Dropout(0.3, noise_shape=(None, 1, None)),
        layers.SpatialDropout1D(0.3),
        layers.AlphaDropout(0.3),
        layers.GaussianDropout(0.3),
        layers.GaussianNoise(0.3),
    ]
    pinned = layers.SimpleRNN(2, dropout=0.5)(x, training=False)
    outputs = [pinned, *(norm(masked) for norm in norms), *(layer(x) for layer in noisy)]
    source = randomised(keras.Model(x, outputs))
    model = interop.from_keras(source)
    model.train()
    inputs = np.abs(sequences(valid=np.tile(VALID, (500, 1))))
    actual = nnx.jit(lambda model, key: model(inputs, rngs=key))(model, jax.random.key(0))
    keras.utils.set_random_seed(0)
    expected = run_keras(source, inputs, training=True)
    assert_close(actual[:3], expected[:3], 1e-4)
    assert_close(model.tensors[f"{norms[0].name}/moving_variance"], norms[0].moving_variance)
    for ours, theirs in zip(actual[3:], expected[3:], strict=True):
        moments = [(np.mean(one), np.std(one)) for one in (ours, theirs)]
        np.testing.assert_allclose(*moments, atol=0.03)
    for dropped in actual[3:5]:  # One mask serves all the steps.
        np.testing.assert_array_equal(dropped[::4, 0] == 0, dropped[::4, 3] == 0)


def test_dropout_that_is_pinned_on_needs_rngs_in_eval_mode():
    keras = keras_of("tf_keras")
    x = keras.Input((STEPS, FEATURES))
    source = keras.Model(x, keras.layers.SimpleRNN(2)(keras.layers.Dropout(0.5)(x, training=True)))
    with pytest.raises(ValueError, match="training=True"):
        interop.from_keras(source)(sequences())


@pytest.mark.parametrize("package", PACKAGES)
def test_stateful_layers_take_and_give_a_carry(package, tmp_path):
    keras = keras_of(package)
    first = keras.layers.LSTM(5, stateful=True, return_sequences=True, name="kept")
    inputs = keras.Input((STEPS, FEATURES), batch_size=BATCH)
    source = randomised(keras.Sequential([inputs, first, keras.layers.SimpleRNN(2)]))
    model, carry = interop.load(save(source, tmp_path / "model.keras")), None
    for seed in range(2):
        carry, outputs = model(sequences(seed), initial_carry=carry, return_carry=True)
        assert_close(outputs, run_keras(source, sequences(seed)))
    assert list(carry) == model.stateful == ["kept"]
    assert_close([carry["kept"].h, carry["kept"].c], [state.numpy() for state in first.states])
    with pytest.raises(ValueError, match="keys from"):
        model(sequences(), initial_carry=carry["kept"])


def test_time_major_stacked_states_and_a_given_mask(tmp_path):
    keras = keras_of("tf_keras")
    layers, x, h, c = keras.layers, keras.Input((None, FEATURES)), keras.Input(5), keras.Input(5)
    options = {"time_major": True, "return_sequences": True}
    y = layers.Bidirectional(layers.SimpleRNN(2, **options), name="both")(x)
    stack = layers.RNN([layers.LSTMCell(5), layers.GRUCell(5)], return_state=True, **options)
    source = randomised(keras.Model([x, h, c], stack(y, initial_state=[[h, c], c])))
    model = interop.load(save(source, tmp_path / "model.h5"))
    inputs = [sequences().swapaxes(0, 1), vectors(5), vectors(5, 1)]
    masks = [VALID.T, None, None]
    actual = jax.jit(lambda model: model(inputs, mask=masks))(model)
    assert_close(actual, run_keras(source, inputs, mask=[VALID.T.copy(), None, None]))
    assert model.layers["both"].time_major


def test_wrong_inputs_are_explained(model):
    with pytest.raises(ValueError, match="takes ids from 0 to 10 and got -1"):
        model(tokens() - 1)
    assert jnp.isnan(run_jitted(model, tokens() - 1)).any()
    with pytest.raises(ValueError, match=r"takes shape \(None, 6\) and got \(4, 6, 3\)"):
        model(sequences())
    with pytest.raises(ValueError, match="takes 1 inputs"):
        model(tokens(), tokens())
    with pytest.raises(KeyError, match=r"Choose from \['values'\]"):
        model.layers["gru"]


def test_converted_model_opens_in_a_fresh_process_without_tensorflow(source, model, tmp_path):
    jaxrnn.save(model, path := tmp_path / "model.safetensors")
    assert content(interop.load(path).describe()) == content(model.describe())
    np.save(tmp_path / "tokens.npy", tokens())
    program = (
        "import sys, jax, jaxrnn, numpy\n"
        "model = jaxrnn.load('model.safetensors')\n"
        "numpy.save('outputs.npy', jax.jit(lambda x: model(x))(numpy.load('tokens.npy')))\n"
        "assert not {'tensorflow', 'keras', 'tf_keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "outputs.npy"), source(tokens()))


@pytest.mark.parametrize("package", PACKAGES)
def test_from_keras_takes_layers_and_cells(package):
    keras = keras_of(package)
    layer = keras.layers.GRU(5, go_backwards=True, return_sequences=True)
    cell = keras.layers.LSTMCell(5)
    with pytest.raises(interop.InteropError, match="no weights yet"):
        interop.from_keras(layer)
    layer.build((BATCH, STEPS, FEATURES))
    cell.build((BATCH, FEATURES))
    assert_close(interop.from_keras(randomised(layer))(sequences()), layer(sequences()))
    x, h, c = vectors(FEATURES), vectors(5, 1), vectors(5, 2)
    carry, _ = interop.from_keras(randomised(cell))(jaxrnn.LSTMState(c=c, h=h), x)
    tensor = pytest.importorskip("tensorflow").constant
    assert_close([carry.h, carry.c], cell(tensor(x), [tensor(h), tensor(c)])[1])
    with pytest.raises(interop.InteropError, match="takes a Keras model"):
        interop.from_keras("model.h5")
