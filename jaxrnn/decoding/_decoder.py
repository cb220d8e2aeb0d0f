"""What greedy decoding, sampling and beam search share: the step from tokens to the next ones."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._cached_calls import call_compiled, call_retraced, only_arrays
from jaxrnn._carry import starting_carries
from jaxrnn._checks import checked_max_steps
from jaxrnn._context import Context
from jaxrnn._loop_types import in_container_of, loop_state, widen
from jaxrnn._masking import place_like_batch, select
from jaxrnn._meshes import with_whole_features
from jaxrnn._stateful import Changes, Snapshot
from jaxrnn._tracing import trace
from jaxrnn._types import Array, PyTree, promote, shapes_of, structs_of
from jaxrnn.cells._foreign import adapt
from jaxrnn.decoding._tabulated import tabulate


class Decoded(NamedTuple):
    """Generated sequences. From `beam_search`, a beam axis follows the batch axes.

    Attributes:
        tokens: `[*batch, max_steps]`, without the start token and padded with the end token.
        lengths: The number of tokens, counting the end token.
        log_probs: Each sequence's total log-probability under the model, which neither a sampler
            nor a length penalty changes.
        finished: False where `max_steps` came before the end token.
        carry: The carry after the step that gave the last token, which it has not read.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    finished: Array
    carry: PyTree


jax.export.register_namedtuple_serialization(Decoded, serialized_name="jaxrnn.Decoded")


class Decoder:
    """`embed`, a cell and `project` as one step, inside a compiled program.

    The state that the modules change travels beside the carry, as `changes`.
    """

    def __init__(
        self,
        parts: list[Any],
        context: Context,
        end_token: int | None,
        *,
        rows: int,
        max_steps: int,
    ) -> None:
        self.cell, self.embed, project = parts
        tabulated = tabulate(self.cell, self.embed, rows=rows, max_steps=max_steps)
        self.parts = parts if tabulated is None else [tabulated, jnp.asarray, project]
        self.snapshot = Snapshot.of(self.parts)
        self.context = context
        self.end_token = end_token

    def start(self, carry: PyTree, tokens: Array) -> tuple[Array, PyTree, Changes]:
        """Blank log-probabilities, and the carry and changes in the types that the step keeps."""
        embedded, _ = trace(lambda: Snapshot.of(self.embed).call(lambda embed: embed(tokens))[0])
        cell, inputs = adapt(self.cell), structs_of(embedded.blank_results())
        carry, _ = starting_carries(lambda: cell.start(inputs, self.context), carry, tokens.shape)

        def probe(state: tuple[PyTree, Changes]) -> PyTree:
            return trace(self.step, jnp.zeros((), jnp.int32), *state, tokens)[0].blank_results()

        carry = place_like_batch(jax.tree.map(jnp.asarray, carry), tokens, tokens.shape)
        return probe((carry, {}))[2], *loop_state(lambda s: probe(s)[:2], carry, self.snapshot)

    def step(
        self, position: Array, carry: PyTree, changes: Changes, tokens: Array
    ) -> tuple[PyTree, Changes, Array]:
        """`(carry, changes, log-probabilities of the next token)`."""

        def run(parts: list[Any]) -> tuple[PyTree, Array]:
            cell, embed, project = parts
            new, outputs = adapt(cell).advance(carry, embed(tokens), self.context.at(position))
            return in_container_of(carry, new), project(outputs)

        (new, logits), changes = self.snapshot.call(run, changes)
        self._check_logits(logits, tokens)
        logits = with_whole_features(logits).astype(promote(logits.dtype, jnp.float32))
        return widen(new, carry), changes, jax.nn.log_softmax(logits)

    def is_end(self, tokens: Array) -> Array:
        return jnp.zeros_like(tokens, bool) if self.end_token is None else tokens == self.end_token

    def finish(self, decoded: Decoded, changes: Changes) -> Decoded:
        """Pads the tokens, and hands the modules the state that they changed."""
        self.snapshot.write(self.parts, changes)
        tokens = decoded.tokens
        written = jax.lax.broadcasted_iota(jnp.int32, tokens.shape, tokens.ndim - 1)
        padding = jnp.full_like(tokens, self.end_token or 0)
        return decoded._replace(
            tokens=select(written < decoded.lengths[..., None], tokens, padding)
        )

    def _check_logits(self, logits: Array, tokens: Array) -> None:
        if not hasattr(logits, "shape") or logits.ndim < 1 or logits.shape[:-1] != tokens.shape:
            raise ValueError(
                f"project returned shape {shapes_of(logits)}, but tokens of shape {tokens.shape} "
                "need one array of logits with those axes and then the vocabulary."
            )
        if self.end_token is not None and self.end_token >= logits.shape[-1]:
            raise ValueError(
                f"end_token is {self.end_token}, but project gives only {logits.shape[-1]} logits. "
                "Pass end_token=None to decode for max_steps."
            )


def run_search(
    search: Callable[..., Decoded],
    parts: list[Any],
    start_tokens: Any,
    *arrays: PyTree,
    end_token: int | None,
    max_steps: int,
    **options: Hashable,
) -> Decoded:
    """`search(parts, start_tokens, *arrays)`, compiled once. `parts` is cell, embed, project."""
    if not (end_token is None or (isinstance(end_token, numbers.Integral) and end_token >= 0)):
        raise ValueError(f"end_token must be a Python integer from 0, or None, not {end_token!r}.")
    tokens = jnp.asarray(start_tokens)
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"start_tokens must be integers, one for each row, not {tokens.dtype}.")
    options["end_token"] = None if end_token is None else int(end_token)
    options["max_steps"] = checked_max_steps(max_steps)
    arguments = (tokens.astype(jnp.int32), *arrays)
    only_modules = adapt(parts[0]).compilable and all(isinstance(p, nnx.Module) for p in parts)
    call = call_compiled if only_modules and only_arrays(arrays) else call_retraced
    return call(search, parts, *arguments, **options)
