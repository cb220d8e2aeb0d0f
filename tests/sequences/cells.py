"""Cells as users write them."""

import jax.numpy as jnp
from flax import nnx

from tests.support import FEATURES, HIDDEN, normal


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
