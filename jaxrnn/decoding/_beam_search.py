"""Beam search.

The cell is mapped over the beam axis, so it sees the batch that it was trained on and the
constants exist once. Each step records which hypothesis it extended with which token, and the
sequences are read back from those records at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._checks import checked_size
from jaxrnn._context import Context, as_key
from jaxrnn._masking import has_batch_axes, select, zero_skipped
from jaxrnn._meshes import shards_must_agree
from jaxrnn._types import Array, PyTree, Randomness, Shape
from jaxrnn.control._bounded import bounded_loop, repeated
from jaxrnn.decoding._decoder import Decoded, Decoder, run_search


def beam_search(
    cell: Any,
    carry: PyTree,
    start_tokens: Any,
    *,
    embed: Callable[[Array], PyTree],
    project: Callable[[PyTree], Array],
    end_token: int | None,
    max_steps: int,
    beam_width: int,
    length_penalty: float = 0.0,
    constants: PyTree = None,
    rngs: Randomness | None = None,
) -> Decoded:
    """Finds likely sequences for each row, as a `Decoded` of `[*batch, beam_width, ...]`.

    Each step keeps the `beam_width` likeliest extensions of the open hypotheses. Those that end
    are set aside, and the best of them are kept. A row stops when no open hypothesis could still
    displace one. Results come best first, by the score of Wu et al. (2016):

        log_probs / ((5 + lengths) / 6) ** length_penalty

    Where fewer sequences exist than `beam_width`, the rest have length 0 and `log_probs` -inf.

    Args:
        cell, carry, start_tokens, embed, project, end_token, max_steps, constants: As for `decode`.
            Nothing needs to be repeated for the beams.
        beam_width: How many hypotheses a row keeps. Width 1 is greedy decoding.
        length_penalty: Above 0 it favours longer sequences; 0.6 is usual.
        rngs: For dropout. A row's hypotheses share its masks.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> beams = jaxrnn.beam_search(
        ...     jaxrnn.GRUCell(3, 5, rngs=rngs), None, jnp.array([1, 2]),
        ...     embed=nnx.Embed(7, 3, rngs=rngs), project=nnx.Linear(5, 7, rngs=rngs),
        ...     end_token=0, max_steps=9, beam_width=4,
        ... )
        >>> beams.tokens.shape, bool((beams.log_probs[:, 0] >= beams.log_probs[:, 1]).all())
        ((2, 4, 9), True)
    """
    if not (isinstance(length_penalty, jax.core.Tracer) or math.isfinite(length_penalty)):
        raise ValueError(f"length_penalty must be a finite number, not {length_penalty}.")
    return run_search(
        _search,
        [cell, embed, project],
        start_tokens,
        carry,
        Context(constants, as_key(rngs)),
        length_penalty,
        end_token=end_token,
        max_steps=max_steps,
        width=checked_size("beam_width", beam_width),
    )


class _Open(NamedTuple):
    """The hypotheses that may grow. An empty slot has `log_probs` -inf."""

    log_probs: Array
    tokens: Array
    carry: PyTree


class _Closed(NamedTuple):
    """The best complete hypotheses. `slots` says where their last step was recorded."""

    scores: Array
    log_probs: Array
    lengths: Array
    slots: Array
    finished: Array
    carry: PyTree


def _search(
    parts: list[Any],
    start_tokens: Array,
    carry: PyTree,
    context: Context,
    length_penalty: float | Array,
    *,
    end_token: int | None,
    max_steps: int,
    width: int,
) -> Decoded:
    decoder = Decoder(
        parts, context, end_token, rows=start_tokens.size * width, max_steps=max_steps
    )
    blank, carry, changes = decoder.start(carry, start_tokens)
    beams = _Beams(start_tokens.shape, width)
    empty = beams.spread(blank[..., 0] - jnp.inf)
    zeros = jnp.zeros_like(empty, jnp.int32)
    slots = zeros + lax.broadcasted_iota(jnp.int32, zeros.shape, beams.axis)
    carry = jax.tree.map(beams.spread, carry)
    first = _Open(jnp.where(slots == 0, 0, empty), beams.spread(start_tokens), carry)

    def score(log_probs: Array, length: int | Array) -> Array:
        relative = jnp.asarray(5 + length).astype(blank.dtype) / 6
        return log_probs / relative ** jnp.asarray(length_penalty, blank.dtype)

    def step(position: Array, live: Array, state: PyTree) -> tuple[Array, PyTree, PyTree]:
        old, closed, changes = state
        # An idle slot repeats the first step: the model need not be defined past the end token.
        fed = select(live[..., None] & ~jnp.isneginf(old.log_probs), old, first)
        carry, changed, log_probs = beams.advance(decoder, position, fed, changes)
        totals, choices = lax.top_k(_extend(old.log_probs[..., None], log_probs), width)
        parents, tokens = jnp.divmod(choices, log_probs.shape[-1])
        carry = beams.take(carry, parents)

        length, finished = position + 1, decoder.is_end(tokens)
        stops = finished | (length == max_steps) | jnp.isnan(totals)
        scores = jnp.where(stops, score(totals, length), -jnp.inf)
        best = beams.best(closed, _Closed(scores, totals, zeros + length, slots, finished, carry))
        new = _Open(jnp.where(stops, -jnp.inf, totals), tokens, carry)

        likeliest = new.log_probs.max(-1)
        hope = jnp.maximum(score(likeliest, length + 1), score(likeliest, max_steps))
        state = *select(live, (new, best), (old, closed)), select(live.any(), changed, changes)
        return live & (hope > best.scores[..., -1]), state, zero_skipped(live, (parents, tokens))

    nothing = _Closed(
        empty, empty if max_steps else first.log_probs, zeros, zeros, zeros != 0, carry
    )
    _, (_, closed, changes), records = bounded_loop(
        step, jnp.ones_like(start_tokens, bool), (first, nothing, changes), max_steps=max_steps
    )
    tokens = beams.read_back(closed, *records)
    return decoder.finish(
        Decoded(tokens, closed.lengths, closed.log_probs, closed.finished, closed.carry), changes
    )


def _extend(totals: Array, log_probs: Array) -> Array:
    """The totals of all extensions of all slots, along one axis."""
    # A positive NaN ranks first, so a broken model shows in the result.
    extended = totals + jnp.where(jnp.isnan(log_probs), jnp.nan, log_probs)
    return lax.collapse(jnp.where(jnp.isneginf(totals), -jnp.inf, extended), totals.ndim - 2)


class _Beams:
    """Arrays `[*batch, width, ...]`. A leaf of the carry without batch axes is shared by all."""

    def __init__(self, batch_shape: Shape, width: int) -> None:
        self.axis, self.width = len(batch_shape), width
        self.batch_shape = batch_shape

    def spread(self, leaf: Array) -> Array:
        return leaf if self._is_shared(leaf) else repeated(leaf, self.width, self.axis)

    def advance(self, decoder: Decoder, position: Array, old: _Open, changes: PyTree) -> PyTree:
        """`decoder.step` for every slot."""
        leaves, structure = jax.tree.flatten(old.carry)
        axes = [None if self._is_shared(leaf) else self.axis for leaf in leaves]

        def step(leaves: list[Array], tokens: Array) -> PyTree:
            return decoder.step(position, structure.unflatten(leaves), changes, tokens)

        def place(leaf: Array, axis: int | None = None) -> Array:
            return leaf[0] if axis is None else jnp.moveaxis(leaf, 0, axis)

        carry, changed, log_probs = jax.vmap(step, (axes, self.axis))(leaves, old.tokens)
        carry = structure.unflatten(map(place, jax.tree.leaves(carry), axes))
        return carry, jax.tree.map(place, changed), place(log_probs, self.axis)

    def take(self, tree: PyTree, slots: Array) -> PyTree:
        def take_leaf(leaf: Array) -> Array:
            if self._is_shared(leaf):
                return leaf
            index = jnp.expand_dims(slots, tuple(range(slots.ndim, leaf.ndim)))
            return jnp.take_along_axis(leaf, index, self.axis, mode="promise_in_bounds")

        return jax.tree.map(take_leaf, tree)

    def best(self, closed: _Closed, candidates: _Closed) -> _Closed:
        """Ties go to `closed`, so its empty slots stay empty."""

        def join(old: Array, new: Array) -> Array:
            return new if self._is_shared(old) else jnp.concatenate([old, new], self.axis)

        both = jax.tree.map(join, closed, candidates)
        return self.take(both, lax.top_k(both.scores, self.width)[1])

    def read_back(self, closed: _Closed, parents: Array, tokens: Array) -> Array:
        """The tokens `[*batch, width, time]`, from records `[*batch, time, width]`."""
        longest = tokens.shape[-2] if shards_must_agree(tokens) else closed.lengths.max(initial=0)

        def visit(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (slots, found), position = state, longest - 1 - turn
            at_step = (
                lax.dynamic_index_in_dim(a, position, self.axis, False) for a in (parents, tokens)
            )
            earlier, token = self.take(tuple(at_step), slots)
            found = lax.dynamic_update_index_in_dim(found, token, position, -1)
            return jnp.where(position < closed.lengths, earlier, slots), found

        blank = jnp.zeros_like(jnp.swapaxes(tokens, -1, -2))
        return (
            lax.fori_loop(0, longest, visit, (closed.slots, blank))[1] if blank.shape[-1] else blank
        )

    def _is_shared(self, leaf: Array) -> bool:
        return not has_batch_axes(leaf, self.batch_shape)
