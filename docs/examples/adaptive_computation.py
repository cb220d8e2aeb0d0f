"""Adaptive computation time (Graves, 2016): each example thinks until it decides to halt.

A network learns the parity of up to four bits, and pays for each step that it takes.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxrnn

BITS, WIDTH = 4, 32


class Thinker(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.cell = jaxrnn.GRUCell(BITS, WIDTH, rngs=rngs)
        self.halt = nnx.Linear(WIDTH, 1, bias_init=nnx.initializers.constant(-1), rngs=rngs)
        self.answer = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each example's logit, its number of steps, and the weight of its last step."""

        def think(carry: tuple) -> tuple:
            x, h, left, _, logit = carry
            h, y = self.cell(h, x)
            halting = nnx.sigmoid(self.halt(y)[0])
            weight = jnp.where(halting < left - 0.01, halting, left)
            return x, h, left - weight, weight, logit + weight * self.answer(y)[0]

        init = inputs, self.cell.initialize_carry(inputs.shape), 1.0, 0.0, 0.0
        result = jaxrnn.while_loop(lambda carry: carry[2] > 0, think, init, max_steps=10)
        return result.carry[4], result.steps, result.carry[3]


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args(arguments)

    bits = jnp.array([[(n >> i) & 1 for i in range(BITS)] for n in range(2**BITS)], jnp.float32)
    parity = bits.sum(1) % 2
    model = Thinker(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    def loss(model: Thinker) -> tuple[jax.Array, tuple]:
        logits, steps, remainder = model(bits)
        errors = optax.sigmoid_binary_cross_entropy(logits, parity)
        return (errors + 0.01 * (steps + remainder)).mean(), (logits, steps)

    @nnx.jit
    def train(model: Thinker, optimizer: nnx.Optimizer) -> tuple:
        gradients, results = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(model, gradients)
        return results

    for _ in range(max(options.steps, 1)):
        logits, steps = train(model, optimizer)
    accuracy = float(((logits > 0) == parity).mean())
    print(f"accuracy {accuracy:.0%}; steps taken by each input: {steps.tolist()}")
    return accuracy


if __name__ == "__main__":
    main()
