"""A float64 NumPy loop, one row and one step at a time, that shares no code with jaxrnn."""

import jax
import numpy as np

from tests.support import assert_close, loss_weights

FUNCTIONS = {
    "tanh": np.tanh,
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "relu": lambda a: np.maximum(a, 0),
    "hard_sigmoid_keras2": lambda a: np.clip(a / 5 + 0.5, 0, 1),
    "hard_sigmoid_keras3": lambda a: np.clip(a / 6 + 0.5, 0, 1),
}


def _value(cell, name, absent=0.0):
    parameter = getattr(cell, name, None)
    return absent if parameter is None else np.asarray(parameter.get_value(), np.float64)


def _clip(a, bound):
    return a if bound is None else np.clip(a, -bound, bound)


def step(cell, state, x):
    """The new state of one row, as a list whose last entry is the output."""
    activation, h = FUNCTIONS[cell.activation_fn], state[-1]
    x, u = x @ _value(cell, "kernel") + _value(cell, "bias"), _value(cell, "recurrent_kernel")
    if not hasattr(cell, "gate_fn"):
        return [activation(x + h @ u)]
    gate, n = FUNCTIONS[cell.gate_fn], cell.hidden_features
    if hasattr(cell, "reset_after"):
        r, z = np.split(gate(x[: 2 * n] + h @ u[:, : 2 * n]), 2)
        u_n, b_h = u[:, 2 * n :], _value(cell, "hidden_bias")
        candidate = x[2 * n :] + (r * (h @ u_n + b_h) if cell.reset_after else (r * h) @ u_n)
        return [z * h + (1 - z) * activation(candidate)]
    i, f, g, o = np.split(x + h @ u, 4)
    (p_i, p_f, p_o), c = _value(cell, "peepholes", np.zeros(3)), state[0]
    c = _clip(gate(f + p_f * c) * c + gate(i + p_i * c) * activation(g), cell.cell_clip)
    h = gate(o + p_o * c) * activation(c) @ _value(cell, "projection_kernel", np.eye(n))
    return [c, _clip(h, cell.projection_clip)]


def run(cell, inputs, carry, mask=None, resets=None, reverse=False):
    """`(carry leaves, outputs)`, with each output at its input's position."""
    inputs = np.asarray(inputs, np.float64)
    final = [np.array(leaf, np.float64) for leaf in jax.tree.leaves(carry)]
    outputs = np.zeros((*inputs.shape[:2], final[-1].shape[-1]))
    for row in range(len(inputs)):
        times = [t for t in range(inputs.shape[1]) if mask is None or mask[row, t]]
        segments = np.cumsum(np.zeros(inputs.shape[1]) if resets is None else resets[row])
        state, current = [leaf[row] for leaf in final], 0
        if reverse and times:
            times, current = times[::-1], segments[times[-1]]
        for t in times:
            if segments[t] != current:
                state, current = [np.zeros_like(leaf) for leaf in state], segments[t]
            state = step(cell, state, inputs[row, t])
            outputs[row, t] = state[-1]
        for leaf, value in zip(final, state, strict=True):
            leaf[row] = value
    return final, outputs


def assert_matches(fn, arguments, results, gradients):
    """Holds the output of `results_and_gradients` to `fn`, by a difference along each leaf."""
    assert_close(results, fn(*arguments))
    weights = [np.asarray(w) for w in jax.tree.leaves(loss_weights(results))]
    leaves, structure = jax.tree.flatten(arguments)
    rng, epsilon = np.random.default_rng(0), 1e-6

    def loss(index, shift):
        moved = [
            np.asarray(a, np.float64) + (shift if i == index else 0) for i, a in enumerate(leaves)
        ]
        values = jax.tree.leaves(fn(*structure.unflatten(moved)))
        return sum((a * w).sum() for a, w in zip(values, weights, strict=True))

    for index, gradient in enumerate(map(np.asarray, jax.tree.leaves(gradients))):
        direction = rng.standard_normal(gradient.shape)
        slope = (loss(index, epsilon * direction) - loss(index, -epsilon * direction)) / 2 / epsilon
        assert abs((gradient * direction).sum() - slope) <= 1e-5 * (1 + np.linalg.norm(gradient))
