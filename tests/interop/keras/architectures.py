"""Models that both tf_keras and Keras 3 can build. Each gives the model and inputs for it."""

import numpy as np

from tests.interop.keras.helpers import (
    FEATURES,
    STEPS,
    VALID,
    VOCABULARY,
    sequences,
    tokens,
    vectors,
)

OTHER_VALID = np.roll(VALID, 1, axis=0)


def _ids(k, **options):
    return k.Input((STEPS,), dtype="int32", **options)


def _steps(k, **options):
    return k.Input((STEPS, FEATURES), **options)


def tagger(k):
    layers = k.layers
    model = k.Sequential(
        [
            k.Input((None,)),
            layers.Embedding(VOCABULARY, 5, mask_zero=True, embeddings_regularizer="l2"),
            layers.SpatialDropout1D(0.3),
            layers.Bidirectional(layers.LSTM(7, return_sequences=True, dropout=0.2)),
            layers.GRU(2, return_sequences=True, recurrent_activation="hard_sigmoid"),
            layers.TimeDistributed(layers.Dense(3, "softmax", kernel_constraint="non_neg")),
            layers.SimpleRNN(5, activation="relu", use_bias=False),
            layers.Dense(2),
        ]
    )
    return model, tokens()


def directions(k):
    layers, x = k.layers, _steps(k)
    masked = layers.Masking()(x)
    both = {"return_sequences": True, "return_state": True}
    backward = layers.GRU(5, go_backwards=True, reset_after=False, activation="softsign")
    outputs = [
        *layers.LSTM(5, go_backwards=True, **both)(masked),
        layers.GRU(5, go_backwards=True, use_bias=False)(masked),
        layers.SimpleRNN(5, zero_output_for_mask=True)(masked),
        layers.Bidirectional(layers.GRU(5), backward_layer=backward, merge_mode="ave")(masked),
        layers.Bidirectional(layers.SimpleRNN(5), merge_mode="mul")(masked),
        *layers.Bidirectional(layers.LSTM(5, **both), merge_mode=None)(x),
        layers.Bidirectional(layers.SimpleRNN(5, return_sequences=True, unroll=True), "sum")(
            masked
        ),
    ]
    return k.Model(x, outputs), sequences()


def encoder_decoder(k):
    layers, source, target, start = k.layers, _ids(k), _ids(k), k.Input((5,))
    embed = layers.Embedding(VOCABULARY, FEATURES, mask_zero=True)
    encoder = layers.Bidirectional(layers.GRU(5, return_state=True))
    _, h, c = encoder(embed(source), initial_state=[start, layers.Activation("tanh")(start)])
    decoder = layers.LSTM(5, return_sequences=True, return_state=True)
    outputs = decoder(embed(target), initial_state=[h, c])
    scores = layers.TimeDistributed(layers.Dense(2))(outputs[0])
    model = k.Model([source, target, start], [scores, *outputs[1:]])
    return model, [tokens(), tokens(1, OTHER_VALID), vectors(5)]


def cells(k):
    layers, x = k.layers, _steps(k)
    masked, shared = layers.Masking()(x), layers.GRUCell(5)
    stack = [layers.LSTMCell(7), layers.GRUCell(2), layers.LSTMCell(5, use_bias=False)]
    outputs = [
        layers.RNN(stack, return_sequences=True)(masked),
        layers.RNN(shared)(masked),
        layers.RNN(shared, go_backwards=True)(masked),
        layers.Bidirectional(layers.RNN(layers.SimpleRNNCell(2)))(masked),
    ]
    return k.Model(x, outputs), sequences()


def nested(k):
    layers = k.layers
    embed = layers.Embedding(VOCABULARY, FEATURES, mask_zero=True, name="embed")
    frozen = layers.Dense(FEATURES, trainable=False)
    inner = _ids(k)
    normalised = layers.BatchNormalization()(frozen(embed(inner)))
    tower = k.Model(inner, layers.GRU(5, name="rnn")(normalised), name="tower")
    head = k.Sequential([k.Input((5,)), layers.BatchNormalization(), layers.Dense(2)], name="head")
    left, right = _ids(k, name="left"), _ids(k, name="right")
    a, b = tower(left), tower(right)
    outputs = {
        "score": layers.Dot(-1, normalize=True)([head(a), head(b)]),
        "difference": layers.Subtract()([a, b]),
        "own": layers.GRU(5, name="rnn")(embed(left)),
        "again": tower(left),
    }
    inputs = {"right": tokens(1, OTHER_VALID), "left": tokens()}
    return k.Model({"right": right, "left": left}, outputs), inputs


def merges(k):
    layers, inputs = k.layers, [_steps(k), _steps(k)]
    a, b = (layers.Masking()(x) for x in inputs)
    read = layers.SimpleRNN(2, return_sequences=True)
    kinds = (layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum)
    outputs = [read(kind()([a, b])) for kind in (*kinds, layers.Minimum)]
    outputs += [read(kind()([a, inputs[1]])) for kind in (layers.Add, layers.Multiply)]
    outputs += [read(layers.Concatenate(axis=1)([a, b]))]
    wide = layers.SimpleRNN(2)
    outputs += [wide(layers.Concatenate()([a, other])) for other in (b, inputs[1])]
    outputs += [layers.Add()([inputs[0], layers.GlobalMaxPooling1D()(inputs[1])])]
    outputs += [layers.Dot((1, 1))(inputs)]
    holes = VALID.copy()
    holes[3] = True
    return k.Model(inputs, outputs), [sequences(0, holes), sequences(1, OTHER_VALID)]


def convolutions(k):
    layers, x = k.layers, _steps(k)
    causal = layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="selu")(x)
    same = layers.Conv1D(4, 2, strides=2, padding="same", use_bias=False)(causal)
    pooled = layers.AveragePooling1D(4, 2, padding="same")(layers.ZeroPadding1D((1, 2))(x))
    y = layers.GRU(5, return_sequences=True)(layers.Concatenate(axis=1)([causal, same]))
    image = layers.Conv2D(2, (2, 3), activation=layers.LeakyReLU(0.1))(
        layers.Reshape((9, -1, 1))(y)
    )
    outputs = [
        pooled,
        layers.MaxPooling1D(2)(layers.Cropping1D((1, 0))(y)),
        layers.MaxPooling1D(4, 1, padding="same")(layers.UpSampling1D(2)(y)),
        layers.GlobalMaxPooling1D(keepdims=True)(y),
        layers.GlobalAveragePooling2D()(layers.MaxPooling2D()(image)),
        layers.Flatten()(layers.Permute((2, 1))(y)),
        layers.RepeatVector(2)(layers.GlobalAveragePooling1D()(y)),
    ]
    return k.Model(x, outputs), sequences()


def pointwise(k):
    layers, x = k.layers, _steps(k)
    y = layers.GRU(5, return_sequences=True, activation=layers.ReLU(6.0))(x)
    y = layers.Dense(5)(y)
    names = ("hard_sigmoid", "gelu", "swish", "softplus", "elu", "exponential", "mish", "softmax")
    each = [
        *map(layers.Activation, names),
        layers.ReLU(0.6, 0.1, 0.2),
        layers.ELU(0.5),
        layers.PReLU(shared_axes=[1]),
        layers.Softmax(axis=1),
        layers.BatchNormalization(center=False, epsilon=0.1),
        layers.BatchNormalization(axis=1, scale=False),
        layers.LayerNormalization(),
        layers.LayerNormalization(axis=[1, 2], center=False),
        layers.LayerNormalization(center=False, scale=False),
        layers.Dropout(0.5),
        layers.GaussianNoise(1.0),
        layers.GaussianDropout(0.5),
        layers.AlphaDropout(0.5),
        layers.ActivityRegularization(0.1),
    ]
    return k.Model(x, [layer(y) for layer in each]), sequences()


def attention(k):
    layers, inputs = k.layers, [_steps(k), _steps(k)]
    query, value = (layers.Masking()(x) for x in inputs)
    shared = layers.Attention(use_scale=True)
    outputs = [
        layers.GRU(5)(shared([query, value], use_causal_mask=True)),
        shared([query, value]),
        layers.Attention(score_mode="concat")([query, value, inputs[0]]),
        layers.AdditiveAttention()([query, value]),
        layers.GlobalAveragePooling1D()(value),
    ]
    some = VALID.copy()
    some[:, 0] = True
    return k.Model(inputs, outputs), [sequences(), sequences(1, some)]


def hierarchy(k):
    layers, words = k.layers, k.Input((2, STEPS), dtype="int32")
    embedded = layers.TimeDistributed(layers.Embedding(VOCABULARY, 3, mask_zero=True))(words)
    sentences = layers.TimeDistributed(layers.GRU(5))(embedded)
    encoder = k.Sequential(
        [_ids(k), layers.Embedding(VOCABULARY, 3, mask_zero=True), layers.GRU(5)]
    )
    outputs = [layers.SimpleRNN(2)(sentences), layers.TimeDistributed(encoder)(words)]
    return k.Model(words, outputs), np.stack([tokens(), tokens(1, OTHER_VALID)], axis=1)


def functions(k):
    if k.__name__ == "keras":
        ops = k.ops
        total, join, cast = ops.sum, ops.concatenate, ops.cast
    else:
        import tensorflow as ops

        total, join, cast = ops.reduce_sum, ops.concat, ops.cast
    x, flags = _steps(k), _ids(k)
    valid = ops.not_equal(flags, 0)
    y = k.layers.GRU(5, return_sequences=True)(1.0 - x * 2.0, mask=valid)
    weights = ops.expand_dims(cast(valid, "float32"), -1)
    outputs = [
        join([y[:, -1], total(y * weights, axis=1) / 3.0], axis=-1),
        y[:, :, 1::2] + ops.tanh(y[:, :, :2]),
        ops.transpose(ops.where(y > 0.1, y, -y), (0, 2, 1)),
        ops.reshape(ops.cumsum(y, axis=1), (-1, STEPS * 5)),
        k.layers.GRU(5)(k.layers.Dense(FEATURES)(y)),
    ]
    return k.Model([x, flags], outputs), [sequences(), tokens()]


ARCHITECTURES = [
    tagger,
    directions,
    encoder_decoder,
    cells,
    nested,
    merges,
    convolutions,
    pointwise,
    attention,
    hierarchy,
    functions,
]
