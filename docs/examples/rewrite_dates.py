"""Trains an encoder-decoder with attention to rewrite "3 March 2021" as "2021-03-03".

It reports how many held-back dates beam search gets exactly right, and plots the alignments.
The plot needs matplotlib: pip install '.[examples]'.
"""

import argparse
import datetime
import itertools
import string
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import jaxrnn

SOURCE_LETTERS = string.ascii_letters + string.digits + " ,."
TARGET_LETTERS = "^$-" + string.digits
START, END = 0, 1
FORMATS = (
    "{0.day} {0:%B %Y}",
    "{0:%B} {0.day}, {0:%Y}",
    "{0:%b} {0.day} {0:%Y}",
    "{0:%A}, {0.day} {0:%B %Y}",
    "{0:%d.%m.%Y}",
)
EMBEDDING, WIDTH = 24, 64

Example = tuple[list[int], list[int]]


class Translator(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        spread = nnx.initializers.normal(1.0)
        self.embed_source = nnx.Embed(
            len(SOURCE_LETTERS), EMBEDDING, embedding_init=spread, rngs=rngs
        )
        self.embed_target = nnx.Embed(
            len(TARGET_LETTERS), EMBEDDING, embedding_init=spread, rngs=rngs
        )
        self.encoder = jaxrnn.Bidirectional(
            jaxrnn.RNN(jaxrnn.GRUCell(EMBEDDING, WIDTH // 2, rngs=rngs)),
            jaxrnn.RNN(jaxrnn.GRUCell(EMBEDDING, WIDTH // 2, rngs=rngs)),
        )
        self.decoder = jaxrnn.AttentionWrapper(
            jaxrnn.GRUCell(EMBEDDING + WIDTH, WIDTH, rngs=rngs),
            jaxrnn.BahdanauAttention(WIDTH, WIDTH, WIDTH // 2, rngs=rngs),
            return_alignments=True,
            rngs=rngs,
        )
        self.project = nnx.Linear(2 * WIDTH, len(TARGET_LETTERS), rngs=rngs)

    def encode(self, source: jax.Array, lengths: jax.Array) -> dict:
        memory = self.encoder(self.embed_source(source), seq_lengths=lengths)
        return self.decoder.prepare(memory, lengths)

    def follow(self, target: jax.Array, constants: dict) -> tuple[jax.Array, jax.Array]:
        """The logits and alignments of each step when the decoder is fed `target`."""
        fed = jnp.pad(target[:, :-1], ((0, 0), (1, 0)), constant_values=START)
        _, (outputs, alignments) = jaxrnn.dynamic_rnn(
            self.decoder, self.embed_target(fed), constants=constants
        )
        return self.project(outputs), alignments


@nnx.jit
def train_step(model: Translator, optimizer: nnx.Optimizer, batch: jaxrnn.Batch) -> jax.Array:
    (source, target), (lengths, _) = batch.data, batch.lengths

    def loss(model: Translator) -> jax.Array:
        logits, _ = model.follow(target, model.encode(source, lengths))
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, target)
        return errors.mean(where=batch.indices[:, None] >= 0)

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


@nnx.jit
def translate(model: Translator, source: jax.Array, lengths: jax.Array) -> tuple:
    """The best beam's tokens, and their alignments."""
    constants = model.encode(source, lengths)
    beams = jaxrnn.beam_search(
        model.decoder,
        None,
        jnp.full(len(source), START),
        embed=model.embed_target,
        project=lambda outputs: model.project(outputs[0]),
        end_token=END,
        max_steps=len("2021-03-03$"),
        beam_width=4,
        constants=constants,
    )
    best = beams.tokens[:, 0]
    return best, model.follow(best, constants)[1]


def make_examples(random: np.random.Generator) -> list[Example]:
    """Each day from 1950 to 2049 once, in a random order and format."""
    first, last = datetime.date(1950, 1, 1), datetime.date(2050, 1, 1)
    days = random.permutation(range(first.toordinal(), last.toordinal()))
    return [
        (
            [SOURCE_LETTERS.index(c) for c in FORMATS[random.integers(len(FORMATS))].format(date)],
            [TARGET_LETTERS.index(c) for c in f"{date}$"],
        )
        for date in map(datetime.date.fromordinal, days)
    ]


def epochs(examples: list[Example], buckets: int) -> Iterator[jaxrnn.Batch]:
    for epoch in itertools.count():
        yield from jaxrnn.bucket_by_length(examples, batch_size=64, num_buckets=buckets, seed=epoch)


def plot(examples: list[Example], tokens: np.ndarray, alignments: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    for row, axes in enumerate(figure.subplots(2, 2).flat):
        source = [SOURCE_LETTERS[i] for i in examples[row][0]]
        target = [TARGET_LETTERS[i] for i in tokens[row, :-1]]
        axes.imshow(alignments[row, : len(target), : len(source)], cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(source)), source)
        axes.set_yticks(range(len(target)), target)
        print("".join(source), "->", "".join(target))
    figure.savefig(path)
    print(f"wrote {path}")


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="training batches")
    parser.add_argument("--buckets", type=int, default=3, help="padded shapes, each compiled once")
    parser.add_argument("--held-back", type=int, default=2000, help="dates to test on, 4 or more")
    parser.add_argument("--plot", type=Path, default=Path("alignments.png"))
    options = parser.parse_args(arguments)
    examples = make_examples(np.random.default_rng(0))
    if options.steps < 1 or not 4 <= options.held_back < len(examples):
        parser.error(f"--steps must be positive, and --held-back from 4 to {len(examples) - 1}")
    held_back, training = examples[: options.held_back], examples[options.held_back :]

    model = nnx.jit(Translator)(nnx.Rngs(0))
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, options.steps))
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), adam), wrt=nnx.Param)
    for step, batch in zip(
        range(1, options.steps + 1), epochs(training, options.buckets), strict=False
    ):
        loss = train_step(model, optimizer, batch)
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}")

    (batch,) = jaxrnn.bucket_by_length(held_back, batch_size=len(held_back), num_buckets=1)
    tokens, alignments = jax.device_get(translate(model, batch.data[0], batch.lengths[0]))
    exact = float((tokens == batch.data[1]).all(1).mean())
    print(f"{exact:.2%} of {len(held_back)} held-back dates are exact")
    plot(held_back, tokens, alignments, options.plot)
    return exact


if __name__ == "__main__":
    main()
