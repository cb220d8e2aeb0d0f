"""Per-example loops and decoding, at width 128, with every example done by step 50."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import interop
import jaxrnn
from benchmarks.case import Candidate, Candidates, Case, compiled

WIDTH, STEPS, VOCABULARY, END = 128, 50, 100, 0


def cases() -> Iterator[Case]:
    for batch in (1, 64):
        for gradient, work in ((False, "forward"), (True, "gradient")):
            for name, build in {
                "while_loop, max_steps 50": functools.partial(_while_loop, False),
                "while_loop with outputs, max_steps 50": functools.partial(_while_loop, True),
                "decode, max_steps 50": _decode_bound,
                "scan": functools.partial(_scan, False),
                "ragged scan": functools.partial(_scan, True),
            }.items():
                # Only the first result has the same shape under either bound.
                yield Case(
                    f"{name}, {work}, batch {batch}",
                    functools.partial(build, batch, gradient),
                    compared=lambda result: result[0],
                )
        yield Case(f"greedy decode, batch {batch}", functools.partial(_greedy, batch))
    for batch in (1, 16):
        yield Case(f"beam search of 4, batch {batch}", functools.partial(_beams, batch, 4))


def _lengths(batch: int) -> jax.Array:
    return jnp.linspace(STEPS, 10, batch).astype(jnp.int32)


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape)


def _compiled(fn: Callable[..., Any], gradient: bool, *args: Any) -> Candidate:
    """`fn`, or the gradient of its squared results with respect to its first argument."""

    def loss(*args: Any) -> jax.Array:
        leaves = jax.tree.leaves(fn(*args))
        return sum((leaf**2).sum() for leaf in leaves if leaf.dtype == jnp.float32)

    return compiled(jax.grad(loss, (0,)) if gradient else fn, *args)


def _by_bound(fn: Callable[..., Any], gradient: bool, *args: Any) -> Candidates:
    return {
        f"max_steps {bound}": _compiled(functools.partial(fn, bound), gradient, *args)
        for bound in (STEPS, 1000)
    }


def _while_loop(has_outputs: bool, batch: int, gradient: bool) -> Candidates:
    def run(max_steps: int, cell: jaxrnn.GRUCell, *init: jax.Array) -> Any:
        def body(carry: Any) -> Any:
            h, y = cell(carry[0], carry[0])
            return (h, carry[1] - 1), y if has_outputs else None

        return jaxrnn.while_loop(
            lambda carry: carry[1] > 0, body, init, max_steps=max_steps, has_outputs=True
        )

    cell = jaxrnn.GRUCell(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    return _by_bound(run, gradient, cell, _normal(batch, WIDTH), _lengths(batch))


def _scan(ragged: bool, batch: int, gradient: bool) -> Candidates:
    def ours(cell: jaxrnn.GRUCell, h: jax.Array, xs: jax.Array, lengths: jax.Array) -> Any:
        return jaxrnn.scan(cell, h, xs, seq_lengths=lengths if ragged else None)

    def by_hand(cell: jaxrnn.GRUCell, h: jax.Array, xs: jax.Array, lengths: jax.Array) -> Any:
        def step(h: jax.Array, now: Any) -> Any:
            new, y = cell(h, now[0])
            live = (now[1] < lengths)[:, None]
            return (jnp.where(live, new, h), jnp.where(live, y, 0)) if ragged else (new, y)

        h, ys = lax.scan(step, h, (xs.swapaxes(0, 1), jnp.arange(STEPS)))
        return h, ys.swapaxes(0, 1)

    cell = jaxrnn.GRUCell(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    args = cell, _normal(batch, WIDTH), _normal(batch, STEPS, WIDTH), _lengths(batch)
    return {
        "jaxrnn": _compiled(ours, gradient, *args),
        "hand-batched": _compiled(by_hand, gradient, *args),
    }


class _Countdown(nnx.Module):
    """A cell whose outputs also say how many steps are left, so that rows end on time."""

    num_feature_axes = 1

    def __init__(self, cell: jaxrnn.LSTMCell) -> None:
        self.cell = cell

    def __call__(self, carry: Any, inputs: jax.Array) -> Any:
        inner, outputs = self.cell(carry[0], inputs)
        return (inner, carry[1] - 1), (outputs, carry[1] - 1)


def _language_model(batch: int) -> tuple[dict[str, Any], dict[str, Any], Any, jax.Array]:
    """`(ours, Flax's, carry, start tokens)`, with the same weights."""
    rngs = nnx.Rngs(0)
    theirs = {
        "cell": nnx.OptimizedLSTMCell(WIDTH, WIDTH, rngs=rngs, keep_rngs=False),
        "embed": nnx.Embed(VOCABULARY, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs),
        "project": nnx.Linear(WIDTH, VOCABULARY, rngs=rngs),
    }
    ours = theirs | {"cell": interop.from_flax(theirs["cell"])}
    return ours, theirs, tuple(_normal(2, batch, WIDTH)), jnp.arange(1, batch + 1)


def _decode_bound(batch: int, gradient: bool) -> Candidates:
    def run(max_steps: int, parts: dict[str, Any], carry: Any, start: jax.Array) -> Any:
        def project(outputs: Any) -> jax.Array:
            return parts["project"](outputs[0]).at[:, END].set(jnp.where(outputs[1] > 0, -99, 99))

        options = {"embed": parts["embed"], "project": project, "max_steps": max_steps}
        decoded = jaxrnn.decode(_Countdown(parts["cell"]), carry, start, end_token=END, **options)
        return decoded.log_probs, decoded.tokens

    parts, _, carry, start = _language_model(batch)
    return _by_bound(run, gradient, parts, (carry, _lengths(batch)), start)


def _logits(parts: dict[str, Any], carry: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    carry, outputs = parts["cell"](carry, parts["embed"](tokens))
    return carry, parts["project"](outputs)


def _greedy(batch: int) -> Candidates:
    ours, theirs, carry, start = _language_model(batch)

    def decode(parts: dict[str, Any], carry: Any, start: jax.Array) -> jax.Array:
        options = {"end_token": None, "max_steps": STEPS}
        return jaxrnn.decode(carry=carry, start_tokens=start, **parts, **options).tokens

    # Closing over the weights is the fastest way to step from Python.
    @jax.jit
    def step(carry: Any, tokens: jax.Array) -> Any:
        carry, logits = _logits(theirs, carry, tokens)
        return carry, logits.argmax(-1)

    def from_python() -> np.ndarray:
        state, tokens = (carry, start), []
        for _ in range(STEPS):
            state = step(*state)
            tokens.append(np.asarray(state[1]))
        return np.stack(tokens, 1)

    return {"jaxrnn": compiled(decode, ours, carry, start), "Flax": Candidate(from_python)}


def _beams(batch: int, width: int) -> Candidates:
    ours, theirs, carry, start = _language_model(batch)

    def search(parts: dict[str, Any], carry: Any, start: jax.Array) -> jax.Array:
        options = {"end_token": None, "max_steps": STEPS, "beam_width": width}
        return jaxrnn.beam_search(carry=carry, start_tokens=start, **parts, **options).log_probs

    @jax.jit
    def step(carry: Any, tokens: jax.Array, totals: jax.Array) -> Any:
        carry, logits = _logits(theirs, carry, tokens)
        extended = totals[..., None] + jax.nn.log_softmax(logits)
        totals, choices = lax.top_k(extended.reshape(batch, -1), width)
        parents, tokens = jnp.divmod(choices, VOCABULARY)
        carry = jax.tree.map(lambda a: jnp.take_along_axis(a, parents[..., None], 1), carry)
        return (carry, tokens, totals), parents

    first = (
        *jax.tree.map(lambda a: jnp.stack([a] * width, 1), (carry, start)),
        jnp.full((batch, width), -jnp.inf, jnp.float32).at[:, 0].set(0),
    )

    def from_python() -> jax.Array:
        state, history = first, np.zeros((batch, width, 0), np.int32)
        for _ in range(STEPS):
            state, parents = step(*state)
            history = np.take_along_axis(history, np.asarray(parents)[..., None], 1)
            history = np.concatenate([history, np.asarray(state[1])[..., None]], -1)
        return state[2]

    return {"jaxrnn": compiled(search, ours, carry, start), "Flax": Candidate(from_python)}
