"""Runs a recurrent layer with Keras's order of states and of steps, and its masked outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxrnn
from interop.model._call import Call
from interop.model._merges import combine

_MODES = {"sum": "add", "mul": "multiply", "average": "average"}


def carry_of_states(layer: Any, states: list[jax.Array], name: str) -> Any:
    """The carry of `layer` from Keras's flat list of states."""
    remaining = iter(states)
    both = isinstance(layer, jaxrnn.Bidirectional)
    carries = tuple(_take_carry(rnn.cell, remaining) for rnn in _directions(layer))
    taken = _states(carries)
    if len(taken) != len(states) or any(state is None for state in taken):
        raise ValueError(f"{name!r} has {len(taken)} states and is given {len(states)}.")
    return carries if both else carries[0]


def run_recurrent(call: Call, initial_carry: Any) -> tuple[Any, list[jax.Array], list[jax.Array]]:
    """The final carry, the outputs, and the states that Keras returns after them."""
    layer, options = _in_mode(call), call.options
    x, mask = call.x, call.mask
    if x.ndim != 3:
        raise ValueError(
            f"The layer {call.name!r} takes sequences of shape (batch, time, features) and got "
            f"shape {x.shape}. Check the shapes of the model's inputs."
        )
    if mask is not None and mask.ndim == 3:
        mask = mask.squeeze(-1)
    if layer.time_major:
        x, mask = x.swapaxes(0, 1), None if mask is None else mask.T
    if options.get("flips_input"):
        x, mask = x[:, ::-1], None if mask is None else mask[:, ::-1]
    both = isinstance(layer, jaxrnn.Bidirectional)
    runner = jaxrnn.Bidirectional(*_directions(layer), merge_fn="pair") if both else layer
    carry, aligned = runner(
        x,
        mask=mask,
        initial_carry=initial_carry,
        keep_order=True,
        time_major=False,
        return_carry=True,
        rngs=call.key(),
    )
    starts = (initial_carry or (None, None)) if both else (initial_carry,)
    sides = zip(aligned, (False, True), strict=True) if both else [(aligned, layer.reverse)]
    outputs = []
    for (sequence, reverse), start in zip(sides, starts, strict=True):
        sequence = _in_reading_order(sequence, mask, reverse, start, options)
        if not options["return_sequences"]:
            outputs.append(sequence[:, -1])
            continue
        sequence = sequence[:, ::-1] if both and reverse else sequence
        outputs.append(sequence.swapaxes(0, 1) if layer.time_major else sequence)
    if both and layer.merge_fn == "concat":
        outputs = [jnp.concatenate(outputs, -1)]
    elif both and layer.merge_fn != "pair":
        outputs = [combine(_MODES[layer.merge_fn], outputs)]
    return carry, outputs, _states(carry) if options["return_state"] else []


def _in_mode(call: Call) -> Any:
    if not call.pinned:
        return call.module
    return nnx.view(call.module, deterministic=not call.training, raise_if_not_found=False)


def _directions(layer: Any) -> list[Any]:
    both = isinstance(layer, jaxrnn.Bidirectional)
    return [layer.forward_rnn, layer.backward_rnn] if both else [layer]


def _take_carry(cell: Any, states: Iterator[jax.Array]) -> Any:
    while hasattr(cell, "cell"):
        cell = cell.cell
    if isinstance(cell, jaxrnn.MultiRNNCell):
        return tuple(_take_carry(inner, states) for inner in cell.cells)
    h: Any = next(states, None)
    c: Any = next(states, None) if isinstance(cell, jaxrnn.LSTMCell) else ()
    return jaxrnn.LSTMState(c=c, h=h) if isinstance(cell, jaxrnn.LSTMCell) else h


def _states(carry: Any) -> list[jax.Array]:
    if isinstance(carry, jaxrnn.LSTMState):
        return [carry.h, carry.c]
    if isinstance(carry, tuple | list):
        return [state for inner in carry for state in _states(inner)]
    return [carry]


def _in_reading_order(
    aligned: jax.Array, mask: jax.Array | None, reverse: bool, start: Any, options: dict[str, Any]
) -> jax.Array:
    """Keras's outputs of one direction, from ours, which are zero at masked steps."""
    sequence = aligned[:, ::-1] if reverse else aligned
    if mask is None:
        return sequence
    rule = options["masked_outputs"]
    # Unrolled, Keras repeats the outputs, and then zeroes a sequence by the mask in input order.
    unreversed = reverse and options["unroll"] and options["return_sequences"]
    if rule == "zeros" and not unreversed:
        return sequence
    steps = jnp.where(mask[:, ::-1] if reverse else mask, jnp.arange(mask.shape[1]), -1)
    latest = jax.lax.cummax(steps, axis=1)[..., None]
    # Before the first valid step this reads step 0, which is masked and so is zero.
    repeated = jnp.take_along_axis(sequence, jnp.maximum(latest, 0), axis=1)
    if rule == "state" and start is not None:
        return jnp.where(latest < 0, _states(start)[0][:, None].astype(repeated.dtype), repeated)
    return jnp.where(mask[..., None], repeated, 0) if rule == "zeros" else repeated
