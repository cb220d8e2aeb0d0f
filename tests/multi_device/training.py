"""Twenty optimiser steps with dropout and ragged lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxrnn
from tests.support import FEATURES, make, normal

BATCH, STEPS, HIDDEN = 8, 19, 4
LENGTHS = np.array([19, 3, 0, 7, 12, 1, 5, 18])
DATA = normal(0, BATCH, STEPS, FEATURES), normal(1, BATCH, STEPS, HIDDEN), LENGTHS
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def new_model():
    first = jaxrnn.DropoutWrapper(make("lstm", hidden=HIDDEN), input_rate=0.2, state_rate=0.2)
    second = jaxrnn.DropoutWrapper(make("gru", HIDDEN, HIDDEN), output_rate=0.2, variational=True)
    return jaxrnn.RNN(jaxrnn.MultiRNNCell([first, jaxrnn.ResidualWrapper(second)]))


def loss(model, key, inputs, targets, lengths, **options):
    return jnp.mean((model(inputs, seq_lengths=lengths, rngs=key, **options) - targets) ** 2)


def train(loss, model, data):
    """The trained parameters, and the text of the compiled step."""

    def step(model, state, number, data):
        gradients = jax.grad(loss)(model, jax.random.key(number), *data)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(model, updates), state

    state = OPTIMIZER.init(model)
    step = jax.jit(step)
    for number in range(20):
        model, state = jax.block_until_ready(step(model, state, number, data))
    return nnx.state(model), step.lower(model, state, 0, data).compile().as_text()
