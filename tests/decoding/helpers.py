"""A small language model, and slow ways to decode it."""

import jax
import numpy as np
from flax import nnx

import jaxrnn
from tests.control.helpers import drawn, row_of
from tests.support import normal

VOCABULARY, END, BATCH, STEPS = 3, 1, 4, 9
START = np.int32([0, 2, 2, 0])


def parts_around(build_cell, seed=0):
    """The arguments `cell`, `embed` and `project`, for a cell with 2 inputs and 5 outputs."""

    def build(rngs):
        embed, project = (
            nnx.Embed(VOCABULARY, 2, rngs=rngs),
            nnx.Linear(5, VOCABULARY, rngs=rngs),
        )
        return {"cell": build_cell(rngs), "embed": embed, "project": project}

    return drawn(build, seed)


GRU = parts_around(lambda rngs: jaxrnn.GRUCell(2, 5, rngs=rngs))


def attending(rngs):
    inner = jaxrnn.LSTMCell(2 + 5, 4, rngs=rngs)
    score = jaxrnn.BahdanauAttention(4, 3, 6, rngs=rngs)
    return jaxrnn.AttentionWrapper(inner, score, attention_features=5, rngs=rngs)


def problem(seed):
    """Arguments for an attending decoder whose rows end at different steps."""
    parts = parts_around(attending, seed=seed)
    return parts | _prepare(parts["cell"], 2 * normal(seed, BATCH, 7, 3), normal(9, 2, BATCH, 4))


@jax.jit
def _prepare(cell, memory, inner):
    constants = cell.prepare(memory, np.int32([7, 2, 0, 5]))
    carry = cell.initialize_carry((BATCH, 2), constants=constants)
    carry = carry._replace(inner=jaxrnn.LSTMState(*inner))
    return {"carry": carry, "constants": constants, "start_tokens": START}


@jax.jit
def _step(parts, carry, token, constants):
    carry, outputs = parts["cell"](carry, parts["embed"](token), constants=constants)
    return carry, jax.nn.log_softmax(parts["project"](outputs))


def python_beam_search(given, row, *, max_steps, width, length_penalty=0.0):
    """Every hypothesis that ever ends, as `(tokens, log-probability, carry)`, best first."""
    carry, constants, start = row_of((given["carry"], given["constants"], START), row)
    parts = {name: given[name] for name in ("cell", "embed", "project")}
    growing, complete = [([], 0.0, carry)], []
    for _ in range(max_steps):
        extended = []
        for tokens, total, carry in growing:
            carry, log_probs = _step(parts, carry, np.int32([start, *tokens][-1]), constants)
            extended += [([*tokens, t], total + p, carry) for t, p in enumerate(log_probs.tolist())]
        kept = sorted(extended, key=lambda hypothesis: -hypothesis[1])[:width]
        complete += [hypothesis for hypothesis in kept if hypothesis[0][-1] == END]
        growing = [hypothesis for hypothesis in kept if hypothesis[0][-1] != END]
    return sorted(complete + growing, key=lambda h: -h[1] / ((5 + len(h[0])) / 6) ** length_penalty)


def as_decoded(hypothesis, max_steps):
    tokens, total, carry = hypothesis
    padded = np.array(tokens + [END] * (max_steps - len(tokens)))
    return jaxrnn.Decoded(padded, len(tokens), total, tokens[-1] == END, carry)


def rescored(parts, start, tokens, lengths, **options):
    """`(log-probabilities, carry)` of given tokens, by `dynamic_rnn`."""
    fed = jax.numpy.concatenate([start[:, None], tokens[:, :-1]], 1)
    carry, outputs = jaxrnn.dynamic_rnn(
        parts["cell"], parts["embed"](fed), seq_lengths=lengths, engine="reference", **options
    )
    each = (jax.nn.log_softmax(parts["project"](outputs)) * jax.nn.one_hot(tokens, VOCABULARY)).sum(
        -1
    )
    return (each * (np.arange(tokens.shape[1]) < lengths[:, None])).sum(1), carry
