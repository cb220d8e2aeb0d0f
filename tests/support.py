"""What the tests share: cells with random weights, gradients, and comparisons of pytrees."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn

BATCH, STEPS, FEATURES, HIDDEN = 4, 7, 3, 5
across_engines = pytest.mark.parametrize("engine", ["reference", "scan"])

CELLS = {
    "simple": (jaxrnn.SimpleRNNCell, {}),
    "lstm": (jaxrnn.LSTMCell, {}),
    "full_lstm": (
        jaxrnn.LSTMCell,
        {"use_peepholes": True, "projection_features": 2, "cell_clip": 0.8, "projection_clip": 0.3},
    ),
    "gru": (jaxrnn.GRUCell, {}),
    "gru_before": (jaxrnn.GRUCell, {"reset_after": False}),
}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def random_like(tree, seed=0, scale=0.5):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: jnp.asarray(scale * rng.standard_normal(a.shape), a.dtype), tree)


def randomized(module, seed=0):
    """With fresh biases, a lost mask or a missing bias would give an error of exactly zero."""
    nnx.update(module, random_like(nnx.state(module, nnx.Param), seed))
    return module


def new(kind, in_features=FEATURES, hidden=HIDDEN, *, seed=0, **options):
    """A cell of any class with random weights; zero initialisers spare the compiler."""
    zeros = {"kernel_init": nnx.initializers.zeros, "recurrent_kernel_init": nnx.initializers.zeros}
    return randomized(kind(in_features, hidden, rngs=nnx.Rngs(0), **zeros, **options), seed)


def make(name, in_features=FEATURES, hidden=HIDDEN, **options):
    kind, fixed = CELLS[name]
    return new(kind, in_features, hidden, **{**fixed, **options})


def random_carry(cell, inputs, seed=1):
    shape = (*inputs.shape[:-2], inputs.shape[-1])
    return random_like(cell.initialize_carry(shape, nnx.Rngs(0)), seed)


def loss_weights(tree):
    return random_like(tree, seed=9, scale=1)


def weighted_sum(tree):
    """A loss whose cotangents differ from element to element."""
    weights = loss_weights(tree)
    return sum(jax.tree.leaves(jax.tree.map(lambda a, w: (a * w).sum(), tree, weights)))


def results_and_gradients(fn, *args):
    """`fn(*args)`, and the gradients of its weighted sum with respect to every argument."""

    def loss(*args):
        results = fn(*args)
        return weighted_sum(results), results

    gradients, results = jax.grad(loss, tuple(range(len(args))), has_aux=True)(*args)
    return results, gradients


def compiled_gradients(fn, *args):
    """The same as one program, which compiles faster than many small ones."""
    return jax.jit(functools.partial(results_and_gradients, fn))(*args)


def run_with_gradients(cell, inputs, carry, mask=None, resets=None, **options):
    """`results_and_gradients` of `dynamic_rnn`, with the arguments and order of `oracle.run`."""

    def run(cell, inputs, carry):
        steps = {"mask": mask, "resets": resets, "keep_order": True}
        return jaxrnn.dynamic_rnn(cell, inputs, initial_carry=carry, **steps, **options)

    return results_and_gradients(run, cell, inputs, carry)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that is compiled."""
    seen = []

    def listen(event, _seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)
