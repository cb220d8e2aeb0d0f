"""The forward and backward pass of the fused engine: padding, layouts, and the large products.

A padded unit is a copy of the last real one that nothing reads, and a padded row has zero inputs.
So neither can meet a NaN that the real ones would not, and their cotangents are zero.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrnn._masking import zero_skipped
from jaxrnn._types import Array, PyTree
from jaxrnn.engines._choices import Request
from jaxrnn.engines._recurrence import Affine, Recurrence, Rows, State, Weights
from jaxrnn.engines.fused._dispatch import run_sweep
from jaxrnn.engines.fused._plan import padded_rows, padded_units
from jaxrnn.engines.fused._steps import backward_step, forward_step, hand_over, split_cotangents
from jaxrnn.engines.fused._sweep import Handover, Operands, Sweep, Tiles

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
        projected = recurrence.dot(self._by_gate(weights.input.kernel), self._inputs, ((2,), (2,)))
        operands = Operands(
            self._matrix[:, :, None],
            {name: self._by_gate(bias) for name, bias in biases.items() if bias is not None},
            Handover(*(self._pack(part, "edge") for part in self._first(self.rows.state))),
            self._conditions() | {"projected": projected},
        )
        step = functools.partial(forward_step, recurrence, save)
        sweep = Sweep(step, recurrence, self.reverse)
        carry, _, streams = run_sweep(self.request, sweep, operands)
        (outputs,) = self._unpack(streams.pop("outputs"))
        return (self._unpack(carry), outputs.astype(recurrence.dtype)), streams

    def backward(
        self, saved: Saved, d_state: State, d_outputs: Array
    ) -> tuple[Weights, State, Array]:
        """The cotangents of the weights, the initial state and the inputs."""
        recurrence, weights = self.recurrence, self.weights
        d_carry = self._pack(d_state)
        nothing = jnp.zeros_like(d_carry, shape=(recurrence.gate_count, *d_carry.shape[1:]))
        operands = Operands(
            self._matrix.transpose(2, 0, 1)[None],
            {},
            Handover(d_carry, nothing),
            self._conditions() | {"saved": saved["saved"], "d outputs": self._pack([d_outputs])},
        )
        step = functools.partial(backward_step, recurrence)
        sweep = Sweep(step, recurrence, not self.reverse)
        *d_first, streams = run_sweep(self.request, sweep, operands)
        (d_state,) = jax.vjp(self._first, self.rows.state)[1](Handover(*map(self._unpack, d_first)))

        d_kept = jnp.split(streams["d kept"], len(streams["d kept"]))
        d_projected, d_products = map(jnp.concatenate, split_cotangents(recurrence, d_kept))
        d_input = self._d_affine(weights.input, self._inputs.transpose(2, 0, 1), d_projected)
        d_recurrent = self._d_affine(self._recurrent, saved["operands"][0], d_products)
        kernel = self._by_gate(weights.input.kernel)
        d_inputs = recurrence.dot(d_projected, kernel, ((0, 1), (0, 1))).swapaxes(0, 1)
        d_inputs = zero_skipped(self.rows.mask, d_inputs[: len(d_outputs)]).astype(recurrence.dtype)
        return Weights(d_input, {"hidden": d_recurrent}, {}), d_state, d_inputs

    @property
    def _recurrent(self) -> Affine:
        return self.weights.recurrent["hidden"]

    @property
    def _matrix(self) -> Array:
        """`[gate, unit, unit of the operand]`."""
        return _padded(self._by_gate(self._recurrent.kernel), -1, padded_units)

    @functools.cached_property
    def _inputs(self) -> Array:
        """`[time, row, feature]`."""
        inputs = zero_skipped(self.rows.mask, self.rows.inputs)
        return _padded(inputs, 0, padded_rows).swapaxes(0, 1)

    def _by_gate(self, weight: Array) -> Array:
        """A kernel as `[gate, unit, feature]`, or a bias as `[gate, unit]`."""
        by_gate = weight.T.reshape(self.recurrence.gate_count, -1, *weight.shape[:-1])
        return _padded(by_gate, 1, padded_units, "edge")

    def _d_affine(self, like: Affine, operand: Array, cotangent: Array) -> Affine:
        features, units = len(like.kernel), self.rows.state[0].shape[1]
        kernel = self.recurrence.dot(operand, cotangent, ((1, 2), (2, 3)))[:features, :, :units]
        bias = None if like.bias is None else cotangent.sum((2, 3))[:, :units].ravel()
        return Affine(kernel.reshape(like.kernel.shape), bias)

    def _pack(self, arrays: Tiles, mode: str = "constant") -> Array:
        """Arrays of `[row, (time,) unit]` as one of `[array, unit, (time,) row]`."""
        stacked = jnp.stack([array.T for array in arrays]).astype(self.recurrence.state_dtype)
        return _padded(_padded(stacked, 1, padded_units, mode), -1, padded_rows)

    def _unpack(self, packed: Array) -> State:
        rows, units = self.rows.state[0].shape
        return tuple(array.T for array in packed[:, :units, ..., :rows])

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

        def as_stream(flags: Array) -> Array:
            return _padded(flags.T[None, None].astype(jnp.float32), -1, padded_rows)

        streams: PyTree = {
            "live": None if mask is None else as_stream(mask),
            "restart": None if restarts is None else as_stream(following(restarts)),
            "scale": None if scale is None else self._pack([following(scale)]),
        }
        return {name: stream for name, stream in streams.items() if stream is not None}


def _padded(array: Array, axis: int, size: Callable[[int], int], mode: str = "constant") -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, size(array.shape[axis]) - array.shape[axis]
    return jnp.pad(array, widths, mode)
