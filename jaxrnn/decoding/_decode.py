"""Greedy decoding and sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._context import Context, as_key
from jaxrnn._masking import select, zero_skipped
from jaxrnn._meshes import varying_axes
from jaxrnn._types import Array, PyTree, Randomness
from jaxrnn.control._bounded import bounded_loop
from jaxrnn.decoding._decoder import Decoded, Decoder, run_search

Sample = Callable[[Array, Array], Array]


def decode(
    cell: Any,
    carry: PyTree,
    start_tokens: Any,
    *,
    embed: Callable[[Array], PyTree],
    project: Callable[[PyTree], Array],
    end_token: int | None,
    max_steps: int,
    constants: PyTree = None,
    sample: Sample | None = None,
    rngs: Randomness | None = None,
) -> Decoded:
    """Generates a sequence for each row by feeding each token back to the cell.

    The work stops once every row has ended. `log_probs` and `carry` have gradients, in which the
    tokens count as fixed.

    Args:
        cell: Any cell, wrapper or stack.
        carry: The first carry, such as an encoder's last; None for the cell's own.
        start_tokens: Integers `[*batch]`.
        embed: Maps tokens `[*batch]` to the cell's inputs; a module or a function.
        project: Maps the cell's outputs to logits `[*batch, vocabulary]`.
        end_token: The token that ends a row; None if there is none.
        max_steps: The most tokens that a row gets.
        constants: Handed to every step, such as `AttentionWrapper.prepare(...)`.
        sample: None takes the likeliest token. Otherwise a `Sampler`, or any function
            `(key, logits) -> tokens`.
        rngs: A key, `nnx.Rngs` or `nnx.RngStream`, for sampling and dropout. Dropout's masks are
            those of `dynamic_rnn` with the same key.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> decoded = jaxrnn.decode(
        ...     jaxrnn.GRUCell(3, 5, rngs=rngs), None, jnp.array([1, 2]),
        ...     embed=nnx.Embed(7, 3, rngs=rngs), project=nnx.Linear(5, 7, rngs=rngs),
        ...     end_token=0, max_steps=9, sample=jaxrnn.Sampler(top_k=4), rngs=rngs,
        ... )
        >>> decoded.tokens.shape, decoded.lengths.shape
        ((2, 9), (2,))
    """
    context = Context(constants, as_key(rngs))
    if sample is not None and not callable(sample):
        raise TypeError(
            f"sample must be None or a function (key, logits) -> tokens, not {sample!r}. "
            "Pass jaxrnn.Sampler(temperature=1.0)."
        )
    if sample is not None and context.key is None:
        raise ValueError("Sampling needs randomness. Pass rngs=jax.random.key(seed).")
    return run_search(
        _decode,
        [cell, embed, project],
        start_tokens,
        carry,
        context,
        sample,
        end_token=end_token,
        max_steps=max_steps,
    )


def _decode(
    parts: list[Any],
    start_tokens: Array,
    carry: PyTree,
    context: Context,
    sample: Sample | None,
    *,
    end_token: int | None,
    max_steps: int,
) -> Decoded:
    decoder = Decoder(parts, context, end_token, rows=start_tokens.size, max_steps=max_steps)
    blank, first, changes = decoder.start(carry, start_tokens)
    key = context.child("sample").own_key()

    def choose(position: Array, log_probs: Array) -> Array:
        if sample is None or key is None:
            return _likeliest(log_probs)
        own_key = jax.random.fold_in(key, position)
        # Under shard_map, the shards would otherwise draw the same numbers for their rows.
        if axes := varying_axes(start_tokens):
            own_key = jax.random.fold_in(own_key, lax.axis_index(axes))
        return sample(own_key, log_probs).astype(jnp.int32)

    def step(position: Array, live: Array, state: PyTree) -> tuple[Array, PyTree, Array]:
        old, changes, lengths, total = state
        # An ended row repeats its first step: the model need not be defined past the end token.
        carry, previous = select(live, old, (first, start_tokens))
        new, changed, log_probs = decoder.step(position, carry, changes, previous)
        tokens = choose(position, lax.stop_gradient(log_probs))
        gained = jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]
        state = (
            select(live, (new, tokens), old),
            select(live.any(), changed, changes),
            lengths + live.astype(jnp.int32),
            total + zero_skipped(live, gained),
        )
        return live & ~decoder.is_end(tokens), state, zero_skipped(live, tokens)

    state = (first, start_tokens), changes, jnp.zeros_like(start_tokens), blank[..., 0]
    live, ((carry, _), changes, lengths, total), tokens = bounded_loop(
        step, jnp.ones_like(start_tokens, bool), state, max_steps=max_steps
    )
    return decoder.finish(Decoded(tokens, lengths, total, ~live, carry), changes)


def _likeliest(log_probs: Array) -> Array:
    """`argmax` as two plain reductions, which a CPU runs faster than one over pairs."""
    tokens = lax.broadcasted_iota(jnp.int32, log_probs.shape, log_probs.ndim - 1)
    return jnp.where(log_probs < log_probs.max(-1, keepdims=True), tokens.shape[-1], tokens).min(-1)
