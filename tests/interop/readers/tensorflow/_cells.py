"""The cells that left with tf.contrib, rebuilt from TensorFlow's operations, and custom ones."""

from tests.interop.readers.tensorflow._writing import cells, tf, v1


class Custom:
    """A cell from a function `step(x, state)`, under the variable scope `name`."""

    def __init__(self, name, state_size, output_size, step):
        self.name, self.state_size, self.output_size, self.step = (
            name,
            state_size,
            output_size,
            step,
        )

    def zero_state(self, batch, dtype):
        return tf.nest.map_structure(lambda width: tf.zeros([batch, width], dtype), self.state_size)

    def __call__(self, x, state):
        with v1.variable_scope(self.name, reuse=v1.AUTO_REUSE):
            return self.step(x, state)


def linear(scope, x, width):
    kernel = v1.get_variable(f"{scope}kernel", [x.shape[1], width])
    return tf.nn.bias_add(x @ kernel, v1.get_variable(f"{scope}bias", [width]))


def cudnn_compatible_lstm(units):
    return cells.LSTMCell(units, forget_bias=0, name="cudnn_compatible_lstm_cell")


def cudnn_compatible_gru(units):
    def step(x, h):
        r, u = tf.split(tf.sigmoid(linear("gates/", tf.concat([x, h], 1), 2 * units)), 2, axis=1)
        candidate = linear("candidate/input_projection/", x, units)
        candidate += r * linear("candidate/hidden_projection/", h, units)
        h = (1 - u) * tf.tanh(candidate) + u * h
        return h, h

    return Custom("cudnn_compatible_gru_cell", units, units, step)


def block_lstm_weights(features, units):
    return {
        "w": v1.get_variable("kernel", [features + units, 4 * units]),
        "b": v1.get_variable("bias", [4 * units]),
        **{f"wc{gate}": v1.get_variable(f"w_{gate}_diag", [units]) for gate in "ifo"},
    }


def block_lstm(units, **options):
    def step(x, state):
        weights = block_lstm_weights(x.shape[1], units)
        result = tf.raw_ops.LSTMBlockCell(
            x=x, cs_prev=state[0], h_prev=state[1], **weights, **options
        )
        return result.h, (result.cs, result.h)

    return Custom("lstm_cell", (units, units), units, step)


def block_gru(units):
    def step(x, h):
        rows = x.shape[1] + units
        shapes = {
            "w_ru": [rows, 2 * units],
            "w_c": [rows, units],
            "b_ru": [2 * units],
            "b_c": [units],
        }
        weights = {name: v1.get_variable(name, shape) for name, shape in shapes.items()}
        h = tf.raw_ops.GRUBlockCell(x=x, h_prev=h, **weights).h
        return h, h

    return Custom("GRUBlockCell", units, units, step)


def fused_lstm(op, units, **options):
    def build(feeds):
        lengths = feeds.lengths()
        with v1.variable_scope("lstm_fused_cell"):
            weights = block_lstm_weights(feeds.x.shape[2], units)
        outputs = op(
            seq_len_max=tf.cast(tf.reduce_max(lengths), tf.int64),
            x=tf.transpose(feeds.x, [1, 0, 2]),
            cs_prev=feeds.leaf(units),
            h_prev=feeds.leaf(units),
            use_peephole=True,
            **weights,
            **options,
        ).h
        mask = tf.transpose(tf.sequence_mask(lengths, tf.shape(feeds.x)[1], tf.float32))
        outputs *= tf.tile(tf.expand_dims(mask, -1), [1, 1, units])
        return tf.transpose(outputs, [1, 0, 2]), ()

    return build


def lstm_like(units, name="basic_lstm_cell", order="ijfo", **changes):
    """BasicLSTMCell's variables, with any of x, gates, c, h and y changed by `f(new, old)`."""

    def changed(part, new, old=None):
        return changes[part](new, old) if part in changes else new

    def step(x, state):
        c, h = state
        gates = linear("", tf.concat([changed("x", x, h), h], 1), 4 * units)
        named = dict(zip(order, tf.split(changed("gates", gates), 4, 1), strict=True))
        i, j, f, o = (named[gate] for gate in "ijfo")
        new_c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
        new_h = tf.tanh(new_c) * tf.sigmoid(o)
        return changed("y", new_h, x), (changed("c", new_c, c), changed("h", new_h, h))

    return Custom(name, (units, units), units, step)
