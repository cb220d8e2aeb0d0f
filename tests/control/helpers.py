"""What the tests of control flow, attention and decoding share."""

import contextlib

import jax
import numpy as np
from flax import nnx

from tests.support import random_like


def drawn(build, seed=0):
    """`build(rngs)` with every parameter, biases too, drawn at random and no initialiser run."""
    graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return nnx.merge(graph, random_like(state, seed, scale=0.6))


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def summed(trees):
    return jax.tree.map(lambda *leaves: np.sum(leaves, 0), *trees)


def row_of(tree, *index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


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


def exported(fn, *shapes):
    """`fn` for CPU, CUDA and TPU; each shape is `("batch, 3", dtype)`."""
    scope = jax.export.SymbolicScope()
    arguments = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in shapes
    ]
    return jax.export.export(jax.jit(fn), platforms=["cpu", "cuda", "tpu"])(*arguments)
