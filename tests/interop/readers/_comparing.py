"""Runs an imported layer from given carry leaves and holds it to a reference."""

import jax
import numpy as np

BATCH, STEPS, FEATURES = 3, 5, 4
LENGTHS = np.array([5, 2, 4], np.int32)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.7, shape).astype(np.float32)


INPUTS = random(BATCH, STEPS, FEATURES)


def run(layer, inputs=INPUTS, lengths=None, carry=None):
    """The leaves of the final carry, and the outputs."""
    options = {"seq_lengths": lengths, "return_carry": True, "engine": "reference"}

    def call(inputs, carry):
        if carry is not None:
            usual, _ = jax.eval_shape(lambda: layer(inputs, **options))
            carry = jax.tree.unflatten(jax.tree.structure(usual), carry)
        return layer(inputs, initial_carry=carry, **options)

    # What is tested is the weights, so nothing is gained by waiting for optimised code.
    quick = jax.jit(call, compiler_options={"xla_backend_optimization_level": 0})
    final, outputs = quick(inputs, carry or None)
    return jax.tree.leaves(final), outputs
