"""What the tests of control flow, attention and decoding share."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.support import random_like


def drawn(build, seed=0):
    """`build(rngs)` with every parameter, biases too, drawn at random and no initialiser run."""
    graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return nnx.merge(graph, random_like(state, seed, scale=0.6))


@jax.jit
def weigh(*trees):
    """A loss that is the sum of its rows' losses."""
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(trees))


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def summed(trees):
    return jax.tree.map(lambda *leaves: np.sum(leaves, 0), *trees)


def row_of(tree, *index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def exported(fn, *shapes):
    """`fn` for CPU, CUDA and TPU; each shape is `("batch, 3", dtype)`."""
    scope = jax.export.SymbolicScope()
    arguments = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in shapes
    ]
    return jax.export.export(jax.jit(fn), platforms=["cpu", "cuda", "tpu"])(*arguments)
