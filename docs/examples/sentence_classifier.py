"""Classifies sentences with a bidirectional LSTM and variational dropout, on ragged batches.

Each line of a file is "text<TAB>label". A fifth of the sentences is held back and scored once, at
the end. A tenth of the rest chooses the epoch to keep.
"""

import argparse
import collections
import contextlib
import re
import sys
import unicodedata
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxrnn

UNKNOWN = 0  # The token of every word that training has not seen.
FEWEST_SENTENCES = 50
BATCH_SIZE, BUCKETS = 32, 2
EMBEDDING_WIDTH, HIDDEN_WIDTH = 64, 48

# Chinese and Japanese have no spaces, so there each character counts as a word.
WORD = re.compile(r"[^\W\u3040-\u9fff]+(?:'\w+)*|\S")

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))

Encoded = list[tuple[list[int], int]]


class Example(NamedTuple):
    words: tuple[str, ...]
    label: str
    path: Path
    line: int


class Classifier(nnx.Module):
    def __init__(self, vocabulary_size: int, label_count: int, rngs: nnx.Rngs) -> None:
        def direction() -> jaxrnn.RNN:
            cell = jaxrnn.LSTMCell(EMBEDDING_WIDTH, HIDDEN_WIDTH, rngs=rngs)
            rates = {"input_rate": 0.5, "state_rate": 0.25, "output_rate": 0.5}
            return jaxrnn.RNN(jaxrnn.DropoutWrapper(cell, variational=True, **rates))

        self.embed = nnx.Embed(vocabulary_size, EMBEDDING_WIDTH, rngs=rngs)
        self.rnn = jaxrnn.Bidirectional(direction(), direction())
        self.head = nnx.Linear(2 * HIDDEN_WIDTH, label_count, rngs=rngs)

    def __call__(
        self, tokens: jax.Array, lengths: jax.Array, rngs: jax.Array | None = None
    ) -> jax.Array:
        outputs = self.rnn(self.embed(tokens), seq_lengths=lengths, rngs=rngs)
        # Outputs past a row's length are zero, so after the ReLU padding cannot win the maximum.
        return self.head(jax.nn.relu(outputs).max(axis=1))


def read_lines(path: Path, encoding: str) -> list[str]:
    hint = "Give the file's encoding, as in --encoding cp1252 or utf-16."
    try:
        content = path.read_text(encoding)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Name files of text<TAB>label lines.")
    except (UnicodeError, LookupError) as error:
        sys.exit(f"{path} is not {encoding} text: {error}. {hint}")
    if "\0" in content:
        sys.exit(f"{path} has zero bytes, so it is not {encoding} text. {hint}")
    # splitlines() would also break at characters such as U+0085, which occur inside sentences.
    return unicodedata.normalize("NFKC", content).removeprefix("\ufeff").split("\n")


def read_examples(path: Path, encoding: str) -> list[Example]:
    examples = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Quotes are no part of a word, so it makes no difference whether a spreadsheet added any.
        fields = [bare for field in line.split("\t") if (bare := field.strip(' "'))]
        if len(fields) == 2:
            examples.append(Example(words_of(fields[0]), label_of(fields[1]), path, number))
        elif fields:
            sys.exit(
                f"{path}, line {number}: expected a text, a tab and a label, but found "
                f"{len(fields)} field(s) in {line[:60]!r}. Correct or remove the line."
            )
    return examples


def words_of(text: str) -> tuple[str, ...]:
    plain = re.sub('["\u201c\u201d]', " ", text.casefold().replace("\u2019", "'"))
    return tuple(WORD.findall(plain))


def label_of(text: str) -> str:
    """One spelling for "Good" and "good", and for "1" and the "1.0" of a spreadsheet."""
    with contextlib.suppress(ValueError):
        if abs(number := float(text)) < 1e15 and number.is_integer():
            return str(int(number))
    return text.casefold()


def read_files(paths: list[Path], encoding: str) -> list[Example]:
    files = [read_examples(path, encoding) for path in paths]
    below_first_lines = {example.label for examples in files for example in examples[1:]}
    for examples in files:
        if len(examples) > 1 and examples[0].label not in below_first_lines:
            header = examples.pop(0)
            print(f"{header.path}, line {header.line}: skipped as a header.", file=sys.stderr)
    examples = [example for examples in files for example in examples]
    counts = collections.Counter(example.label for example in examples)
    distinct = len({example.words for example in examples})
    for example in examples:
        if counts[example.label] == 1 and distinct >= FEWEST_SENTENCES:
            sys.exit(
                f"{example.path}, line {example.line}: the label {example.label[:60]!r} occurs "
                "only once. Correct or remove the line, and check that the label comes last."
            )
    if distinct < FEWEST_SENTENCES or len(counts) < 2:
        sys.exit(
            f"Found {distinct} different sentence(s) and {len(counts)} label(s). Training needs "
            f"at least {FEWEST_SENTENCES} sentences and two labels."
        )
    return examples


def hold_back(examples: list[Example], one_in: int) -> tuple[list[Example], list[Example]]:
    """`(kept, held back)`, at random. Copies of a sentence stay on one side."""
    sentences = sorted({example.words for example in examples})
    order = np.random.default_rng(0).permutation(len(sentences))
    chosen = {sentences[index] for index in order[::one_in]}
    return (
        [example for example in examples if example.words not in chosen],
        [example for example in examples if example.words in chosen],
    )


@jax.jit
def train_step(
    model: Classifier, moments: optax.OptState, batch: jaxrnn.Batch, step: int
) -> tuple[Classifier, optax.OptState, jax.Array]:
    (tokens, labels), (lengths, _) = batch.data, batch.lengths
    word_key, dropout_key = jax.random.split(jax.random.fold_in(jax.random.key(1), step))
    # Hiding some words teaches the model what to do with unknown ones.
    tokens = jnp.where(jax.random.bernoulli(word_key, 0.1, tokens.shape), UNKNOWN, tokens)

    def mean_loss(model: Classifier) -> jax.Array:
        logits = model(tokens, lengths, dropout_key)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=batch.indices >= 0)  # A bucket's last batch has filler rows.

    loss, gradients = jax.value_and_grad(mean_loss)(model)
    updates, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(model, updates), moments, loss


@jax.jit
def count_correct(model: Classifier, batch: jaxrnn.Batch) -> jax.Array:
    (tokens, labels), (lengths, _) = batch.data, batch.lengths
    predictions = nnx.view(model, deterministic=True)(tokens, lengths).argmax(-1)
    return jnp.sum(predictions == labels, where=batch.indices >= 0)


def accuracy(model: Classifier, examples: Encoded) -> float:
    batches = jaxrnn.bucket_by_length(examples, batch_size=BATCH_SIZE, num_buckets=BUCKETS)
    return sum(int(count_correct(model, batch)) for batch in batches) / len(examples)


def train(model: Classifier, training: Encoded, validation: Encoded, epochs: int) -> Classifier:
    """The model after the last of the epochs that did best on `validation`."""
    moments, step, best, best_accuracy = OPTIMIZER.init(model), 0, model, 0.0
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in jaxrnn.bucket_by_length(
            training, batch_size=BATCH_SIZE, num_buckets=BUCKETS, seed=epoch
        ):
            model, moments, loss = train_step(model, moments, batch, step := step + 1)
            losses.append(loss)
        score = accuracy(model, validation)
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, validation {score:.1%}", flush=True)
        if score >= best_accuracy:
            best, best_accuracy = model, score
    return best


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="lines of text<TAB>label")
    parser.add_argument("--encoding", default="utf-8", help="of the files (default: utf-8)")
    parser.add_argument("--epochs", type=int, default=10, help="passes (default: 10)")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error(f"--epochs must be positive, not {options.epochs}")

    examples = read_files(options.files, options.encoding)
    rest, held_back = hold_back(examples, one_in=5)
    training, validation = hold_back(rest, one_in=10)
    labels = {label: index for index, label in enumerate(sorted({e.label for e in examples}))}
    words = sorted({word for example in training for word in example.words})
    vocabulary = {word: token for token, word in enumerate(words, UNKNOWN + 1)}
    print(
        f"{len(training):,} sentences to train on, {len(validation):,} to choose the epoch, "
        f"{len(held_back):,} held back; {len(words):,} words; labels {[*labels]!a}"
    )

    def encode(examples: list[Example]) -> Encoded:
        return [([vocabulary.get(w, UNKNOWN) for w in e.words], labels[e.label]) for e in examples]

    model = jax.jit(lambda: Classifier(len(words) + 1, len(labels), nnx.Rngs(0)))()
    model = train(model, encode(training), encode(validation), options.epochs)
    commonest = max(collections.Counter(example.label for example in held_back).values())
    print(
        f"Held-back accuracy: {accuracy(model, encode(held_back)):.1%}. "
        f"Always giving the commonest label scores {commonest / len(held_back):.1%}."
    )


if __name__ == "__main__":
    main()
