"""Cells and layers as users write them."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxrnn
from tests.support import FEATURES, HIDDEN, make, normal


class Singular(nnx.Module):
    """NaN at a zero input, and at an input of ones."""

    num_feature_axes = 1

    def __init__(self):
        self.kernel = nnx.Param(jnp.asarray(normal(0, FEATURES, HIDDEN)))

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.full((*input_shape[:-1], HIDDEN), 0.25)

    def __call__(self, carry, inputs):
        carry = jnp.tanh(carry + (inputs / inputs.std(-1, keepdims=True)) @ self.kernel[...])
        return carry, carry


class Counting(nnx.Module):
    """Dicts in and out, leaves of several ranks, and a counter without batch axes."""

    num_feature_axes = 1

    def __init__(self):
        self.gain = nnx.Param(jnp.array(0.5))

    def initialize_carry(self, input_shape, rngs=None):
        return {"steps": jnp.zeros((), jnp.int32), "total": jnp.zeros(input_shape["x"].shape)}

    def __call__(self, carry, inputs):
        steps = carry["steps"] + 1
        weight = inputs["id"] + inputs["image"].sum((-1, -2))
        total = self.gain[...] * carry["total"] + inputs["x"] * weight[..., None] / steps
        return {"steps": steps, "total": total}, {"total": total, "id": inputs["id"]}


class Attending(nnx.Module):
    """Its carry is as long as the memory that it is given."""

    num_feature_axes = 1

    def initialize_carry(self, input_shape, rngs=None, *, constants):
        return jnp.zeros(constants["memory"].shape[:-1])

    def __call__(self, carry, inputs, *, constants):
        scores = carry + jnp.einsum("bmf,bf->bm", constants["memory"], inputs)
        return scores, scores.sum(-1)


class Stateful(nnx.Module):
    num_feature_axes = 1

    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.calls = nnx.BatchStat(jnp.array(0))

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.zeros(input_shape)

    def __call__(self, carry, inputs):
        self.calls[...] += 1
        return carry + inputs, self.dropout(inputs)


class Echo(nnx.Module):
    """Outputs its inputs, and its carry as it was read."""

    num_feature_axes = 1

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.ones(
            jax.tree.leaves(input_shape)[0].shape if isinstance(input_shape, dict) else input_shape
        )

    def __call__(self, carry, inputs):
        return jnp.ones_like(carry), {"inputs": inputs, "carry": carry}


class Identity(Echo):
    def __call__(self, carry, inputs):
        return carry, inputs


class Opaque(nnx.Module):
    """Hides that a cell is built in, so that the float64 loop can judge it."""

    num_feature_axes = 1

    def __init__(self, cell):
        self.cell = cell

    def initialize_carry(self, input_shape, rngs=None):
        return self.cell.initialize_carry(input_shape)

    def __call__(self, carry, inputs):
        return self.cell(carry, inputs)


def both_ways(in_features=FEATURES, **options):
    cells = make("lstm", in_features), make("gru", in_features, seed=1)
    return jaxrnn.Bidirectional(*map(jaxrnn.RNN, cells), **options)
