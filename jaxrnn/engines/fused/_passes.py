"""The forward and backward pass of the fused engine: a sweep each, and the large products."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxrnn._masking import zero_skipped
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._choices import Request
from jaxrnn.engines._recurrence import Affine, Recurrence, Rows, State, Weights
from jaxrnn.engines.fused._dispatch import run_sweep
from jaxrnn.engines.fused._steps import backward_step, forward_step, hand_over
from jaxrnn.engines.fused._sweep import Handover, Operands, Sweep, multiply

Saved = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class FusedPasses:
    recurrence: Recurrence
    weights: Weights
    rows: Rows
    reverse: bool
    request: Request

    def forward(self, save: bool) -> tuple[tuple[State, Array], Saved]:
        """`((final state, outputs), saved)`."""
        recurrence, weights = self.recurrence, self.weights
        biases = {"input bias": weights.input.bias, "recurrent bias": self._recurrent.bias}
        projected = self._by_gate(recurrence.dot(self._inputs, weights.input.kernel))
        operands = Operands(
            self._by_gate(self._recurrent.kernel)[None],
            {name: self._by_gate(bias) for name, bias in biases.items() if bias is not None},
            self._first(self.rows.state),
            self._conditions() | {"projected": projected},
        )
        step = functools.partial(forward_step, recurrence, save)
        last, streams = run_sweep(self.request, Sweep(step, recurrence, self.reverse), operands)
        return (tuple(last.carry), streams.pop("outputs")[:, :, 0]), streams

    def backward(
        self, saved: Saved, d_state: State, d_outputs: Array
    ) -> tuple[Weights, State, Array]:
        """The cotangents of the weights, the initial state and the inputs."""
        recurrence, weights = self.recurrence, self.weights
        matrix = self._by_gate(self._recurrent.kernel).transpose(1, 2, 0)[:, :, None]
        streams = {
            "kept": saved["kept"],
            "memory": saved.get("memory", saved["operands"]),
            "d outputs": d_outputs[:, :, None].astype(recurrence.state_dtype),
        }
        first = Handover(tuple(d_state), (jnp.zeros_like(d_state[0]),) * recurrence.gate_count)
        sweep = Sweep(functools.partial(backward_step, recurrence), recurrence, not self.reverse)
        last, streams = run_sweep(
            self.request, sweep, Operands(matrix, {}, first, self._conditions() | streams)
        )
        d_first = last._replace(operands=multiply(recurrence, last.operands, matrix))
        (d_state,) = jax.vjp(self._first, self.rows.state)[1](d_first)

        streams = {name: jax.lax.collapse(stream, 2) for name, stream in streams.items()}
        d_products = streams["d products"]
        d_projected = streams.get("d projected", d_products)
        d_input = self._d_affine(weights.input, self._inputs, d_projected)
        d_recurrent = self._d_affine(self._recurrent, saved["operands"][:, :, 0], d_products)
        d_inputs = recurrence.dot(d_projected, weights.input.kernel, ((2,), (1,)))
        d_inputs = zero_skipped(self.rows.mask, d_inputs).astype(recurrence.dtype)
        return Weights(d_input, {"hidden": d_recurrent}, {}), d_state, d_inputs

    @property
    def _recurrent(self) -> Affine:
        return self.weights.recurrent["hidden"]

    @functools.cached_property
    def _inputs(self) -> Array:
        return zero_skipped(self.rows.mask, self.rows.inputs)

    def _by_gate(self, array: Array) -> Array:
        return array.reshape(*array.shape[:-1], self.recurrence.gate_count, -1)

    def _d_affine(self, like: Affine, operand: Array, cotangent: Array) -> Affine:
        kernel = self.recurrence.dot(operand, cotangent, ((0, 1), (0, 1)))
        return Affine(kernel, None if like.bias is None else cotangent.sum((0, 1)))

    def _first(self, state: State) -> Handover:
        time = -1 if self.reverse else 0
        return hand_over(
            state, *jax.tree.map(lambda a: a[:, time], (self.rows.restarts, self.rows.scale))
        )

    def _conditions(self) -> dict[str, Array]:
        """The streams that `_steps` reads in both directions."""
        _, inputs, scale, mask, restarts = self.rows

        def following(array: Array) -> Array:
            array = jnp.broadcast_to(array, (*inputs.shape[:2], *array.shape[2:]))
            blank = jnp.zeros_like(array[:, :1])
            parts = [blank, array[:, :-1]] if self.reverse else [array[:, 1:], blank]
            return jnp.concatenate(parts, 1)

        streams: PyTree = {"live": mask} | jax.tree.map(
            following, {"restart": restarts, "scale": scale}
        )
        return {
            name: stream.reshape(*inputs.shape[:2], 1, -1).astype(jnp.float32)
            for name, stream in streams.items()
            if stream is not None
        }
