"""Trains a character language model, draws a sample from it, and exports it to TensorFlow.

Without a file it learns from Python's own help text. The last tenth of the text is held back.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import tempfile
import time
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import interop
import jaxrnn

ROWS, WINDOW = 32, 64  # Gradients flow back through one window; the carry goes on to the next.
FEWEST_CHARACTERS = 2_000
MOST_HELD_BACK = 200_000
MOST_PASSES = 40  # Further passes only teach the model the text by heart.
REPORTS = 8
PEAK_LEARNING_RATE = 1e-2

# Without weight decay, training at this rate diverges after about a thousand steps.
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99), optax.add_decayed_weights(0.1)
)


class LanguageModel(nnx.Module):
    def __init__(self, alphabet_size: int, width: int, rngs: nnx.Rngs) -> None:
        unit_normal = nnx.initializers.normal(1.0)
        self.embed = nnx.Embed(alphabet_size, 32, embedding_init=unit_normal, rngs=rngs)
        cell = jaxrnn.GRUCell(32, width, rngs=rngs)
        self.rnn = jaxrnn.RNN(jaxrnn.DropoutWrapper(cell, output_rate=0.1))
        self.head = nnx.Linear(width, alphabet_size, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits of each next character. This is what TensorFlow gets."""
        return self.head(self.rnn(self.embed(tokens)))

    def first_carry(self, rows: int) -> jax.Array:
        return self.rnn.cell.initialize_carry((rows, self.embed.features))

    def loss(
        self, carry: jax.Array, window: jax.Array, key: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Nats per character on one window, and the carry for the next."""
        inputs, targets = self.embed(window[:, :-1]), window[:, 1:]
        carry, outputs = self.rnn(inputs, initial_carry=carry, return_carry=True, rngs=key)
        losses = optax.softmax_cross_entropy_with_integer_labels(self.head(outputs), targets)
        return losses.mean(), carry


def help_text() -> str:
    """The prose of Python's help, without the tables and indentation that would swamp it."""
    lines = (" ".join(line.split()) for line in "\n".join(topics.values()).split("\n"))
    return "\n".join(line for line in lines if not line.startswith(("|", "+", "=", "--", "**")))


def read_text(path: Path | None, encoding: str) -> str:
    if path is None:
        return help_text()
    remedy = "Name a plain text file, and give its encoding, as in --encoding cp1252 or utf-16."
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Name a text file, or none.")
    except (UnicodeError, LookupError) as error:
        sys.exit(f"Cannot read {path} as {encoding}: {error}. {remedy}")
    if "\0" in text:
        sys.exit(f"Cannot read {path} as {encoding}: it has zero bytes. {remedy}")
    # Differences that no reader would see are not worth learning.
    lines = unicodedata.normalize("NFC", text).replace("\xa0", " ").split("\n")
    text = "\n".join(map(str.rstrip, lines)).rstrip()
    if len(text) < FEWEST_CHARACTERS:
        sys.exit(
            f"{path} is too short: it has {len(text):,} characters, and training needs at least "
            f"{FEWEST_CHARACTERS:,}. Name a longer text, or none."
        )
    return text


def tokenize(text: str) -> tuple[list[str], np.ndarray]:
    """The sorted characters that occur, and each character's position among them."""
    alphabet = sorted(set(text))
    position = {letter: index for index, letter in enumerate(alphabet)}
    return alphabet, np.fromiter(map(position.get, text), np.int32, len(text))


def windows(tokens: np.ndarray) -> np.ndarray:
    """`[count, rows, WINDOW + 1]`, in which each row continues that row of the window before."""
    rows = min(ROWS, len(tokens) // (WINDOW + 1))
    streams = tokens[: len(tokens) // rows * rows].reshape(rows, -1)
    overlapping = np.lib.stride_tricks.sliding_window_view(streams, WINDOW + 1, axis=1)
    return overlapping[:, ::WINDOW].swapaxes(0, 1)


@jax.jit
def train_step(
    model: LanguageModel,
    moments: optax.OptState,
    carry: jax.Array,
    window: jax.Array,
    step: int,
    learning_rate: float,
) -> tuple[LanguageModel, optax.OptState, jax.Array, jax.Array]:
    key = jax.random.fold_in(jax.random.key(1), step)
    differentiate = jax.value_and_grad(LanguageModel.loss, has_aux=True)
    (loss, carry), gradients = differentiate(model, carry, window, key)
    directions, moments = OPTIMIZER.update(gradients, moments, model)
    model = optax.apply_updates(model, optax.tree.scale(-learning_rate, directions))
    return model, moments, carry, loss


@jax.jit
def validation_loss(model: LanguageModel, held_back: jax.Array) -> jax.Array:
    model = nnx.view(model, deterministic=True)
    start = model.first_carry(held_back.shape[1])
    return jax.lax.scan(lambda *step: model.loss(*step)[::-1], start, held_back)[1].mean()


def train(
    model: LanguageModel, training: np.ndarray, held_back: np.ndarray, steps: int, seconds: float
) -> LanguageModel:
    """Trains until either the steps or the seconds are used up."""
    moments, fresh = OPTIMIZER.init(model), model.first_carry(training.shape[1])
    print("Compiling...", flush=True)
    jax.block_until_ready(train_step(model, moments, fresh, training[0], 0, 0.0))
    print("done   step  training loss  validation loss  characters per second", flush=True)
    carry, elapsed, progress, losses, reports = fresh, 0.0, 0.0, [], 0
    for step in itertools.count(1):
        index, started = (step - 1) % len(training), time.perf_counter()
        # The run's length in steps may be unknown, so the schedule follows its progress.
        rate = PEAK_LEARNING_RATE * min(step / 20, 1.0, 2 * (1 - progress))
        model, moments, carry, loss = train_step(
            model, moments, carry if index else fresh, training[index], step, rate
        )
        losses.append(float(loss))
        elapsed += time.perf_counter() - started
        progress = min(1.0, max(step / steps, elapsed / seconds))
        if int(progress * REPORTS) > reports:
            validation = validation_loss(model, held_back)
            speed = step * training.shape[1] * WINDOW / elapsed
            print(
                f"{progress:4.0%} {step:6} {np.mean(losses):14.3f} {validation:16.3f} "
                f"{speed:22,.0f}",
                flush=True,
            )
            losses, reports = [], int(progress * REPORTS)
        if progress == 1:
            break
    print(f"Validation loss: {validation:.3f} nats per character.")
    return model


@jax.jit
def sample(model: LanguageModel, prompt: jax.Array) -> jax.Array:
    """Reads the prompt, then feeds the model its own output."""
    carry, _ = model.rnn(model.embed(prompt[None, :-1]), return_carry=True)
    decoded = jaxrnn.decode(
        model.rnn.cell,
        carry,
        prompt[-1:],
        embed=model.embed,
        project=model.head,
        end_token=None,
        max_steps=400,
        sample=jaxrnn.Sampler(temperature=0.7),
        rngs=jax.random.key(2),
    )
    return jnp.concatenate([prompt, decoded.tokens[0]])


def export(model: LanguageModel, example: np.ndarray, destination: Path | None) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        print("TensorFlow is not installed, so nothing was exported: pip install '.[tf]'")
        return
    print("Exporting, and running the export in TensorFlow...", flush=True)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Hides complaints about a missing GPU.
    try:
        with tempfile.TemporaryDirectory() as scratch:
            report = interop.export(model, destination or Path(scratch, "model"), example=example)
    except (interop.InteropError, OSError) as error:
        sys.exit(f"The export failed: {error}")
    print(f"Largest difference from {report.target}: {report.largest_difference:.1e}.")
    if destination:
        print(f"Wrote {destination}. Its tokens index the text's characters in sorted order.")
    else:
        print("The export was not kept; --export PATH keeps it.")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="the text to learn from")
    parser.add_argument("--encoding", default="utf-8", help="of the file (default: utf-8)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=35, help="training time (default: 35)")
    length.add_argument("--steps", type=int, help="train this many batches, for a repeatable run")
    parser.add_argument("--width", type=int, default=256, help="of the GRU (default: 256)")
    parser.add_argument("--export", type=Path, metavar="PATH", help="SavedModel, .keras or .h5")
    options = parser.parse_args(arguments)
    for name in ("seconds", "steps", "width"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, not {value}")
    if options.export and not options.export.absolute().parent.is_dir():
        parser.error(f"--export needs the folder {options.export.parent}, which does not exist")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    alphabet, tokens = tokenize(read_text(options.file, options.encoding))
    split = len(tokens) - min(len(tokens) // 10, MOST_HELD_BACK)
    training, held_back = windows(tokens[:split]), windows(tokens[split:])
    print(
        f"{options.file or 'The help text of Python'}: {len(tokens):,} characters of "
        f"{len(alphabet)} kinds. The last {len(tokens) - split:,} are held back. "
        f"Guessing costs {np.log(len(alphabet)):.3f} nats per character."
    )

    model = jax.jit(lambda: LanguageModel(len(alphabet), options.width, nnx.Rngs(0)))()
    steps = options.steps or MOST_PASSES * len(training)
    model = train(model, training, held_back, steps, np.inf if options.steps else options.seconds)
    model.eval()

    letters = (alphabet[token] for token in sample(model, held_back[0, 0, :40]).tolist())
    # The file may hold control characters, which a terminal would obey.
    shown = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in letters)
    print(f"\nA sample, after 40 characters of held-back text:\n\n{shown}\n")
    export(model, held_back[0, :2, :WINDOW], options.export)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # For consoles that lack some characters.
    main()
