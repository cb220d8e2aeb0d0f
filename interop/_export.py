"""Writes modules in other frameworks' formats, exactly or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from interop._description import Layer
from interop._destinations import TITLES, Format, check_destination, choose_format
from interop._errors import InteropError, UnsupportedError, in_brief
from interop._quiet import quietly
from interop.describe import (
    as_layer,
    check_module,
    describe_layer,
    inference_copy,
    subject_of,
)
from interop.writers import torch
from interop.writers._checks import check_layers, check_whole
from interop.writers._formats import (
    build_keras,
    write_jaxrnn,
    write_keras,
    write_saved_model,
    write_tf1,
    write_torch,
)
from interop.writers.cudnn import cudnn_buffer
from interop.writers.keras import keras_target
from jaxrnn.persistence import atomic_path


@dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Attributes:
        target: The framework and release that opened the file and ran it.
        largest_difference: Between its outputs and the module's on seeded inputs; relative where
            outputs exceed 1. jaxrnn's own files are compared weight by weight.
        notes: What the file holds, and what it leaves out.
    """

    path: Path
    format: Format
    target: str
    largest_difference: float
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        compared = (
            "Its weights read back as they were written."
            if self.format == "jaxrnn"
            else f"Largest difference between this file in {self.target} and the model in jaxrnn: "
            f"{self.largest_difference:.1e}."
        )
        return [f"Wrote {self.path} ({TITLES[self.format]}). {compared}", *self.notes]


def export(
    module: Any,
    path: str | os.PathLike[str],
    *,
    format: Format | None = None,
    example: Any = None,
    lengths: bool | None = None,
    lstm_scope: str = "lstm_cell",
    overwrite: bool = True,
) -> Export:
    """Writes what `module` computes in inference, and runs the file in its framework first.

    Raises `UnsupportedError`, and leaves `path` as it was, if the format cannot express the module.

    Args:
        module: A cell, a layer, an `interop.Model`, or your own `nnx.Module`.
        path: Its suffix chooses the format: .safetensors ("jaxrnn"), .keras ("keras3"), .h5
            ("keras2"), none ("saved_model"), .ckpt ("tf1") or .pt ("torch").
        format: Overrides the suffix, as "torch" does for a state dict in a .safetensors file.
        example: An input, or a tuple of them, where the module's layers do not imply them.
        lengths: Whether the export has an input for lengths. By default a SavedModel has one,
            and a Keras model only if the module requires it; a layer obeys Keras's `mask=`.
        lstm_scope: For a TF1 checkpoint: "lstm_cell", "basic_lstm_cell" or
            "cudnn_compatible_lstm_cell". The bias suits that class's default `forget_bias`.
        overwrite: Whether an existing file or SavedModel is replaced.
    """
    if not isinstance(path, str | os.PathLike):
        raise InteropError("export takes the module first and then the path of the file to write.")
    check_module(module)
    path = Path(path).expanduser()
    chosen = choose_format(path, format)
    check_destination(path, chosen, overwrite=overwrite)
    with quietly(), atomic_path(path, replace_folder=True) as staged:
        if chosen == "jaxrnn":
            return Export(path, chosen, *write_jaxrnn(module, staged))
        subject = subject_of(module, example, lengths, optional_lengths=chosen == "saved_model")
        writers: dict[Format, Callable[[], tuple[str, float]]] = {
            "keras3": lambda: write_keras(subject, staged, 3),
            "keras2": lambda: write_keras(subject, staged, 2),
            "saved_model": lambda: write_saved_model(subject, staged),
            "tf1": lambda: write_tf1(subject, staged, lstm_scope),
            "torch": lambda: write_torch(subject, staged),
        }
        with _refusals_of(TITLES[chosen]):
            target, largest = writers[chosen]()
    return Export(path, chosen, target, largest, tuple(subject.notes))


def to_keras(
    module: Any, *, generation: Literal[2, 3] = 3, example: Any = None, lengths: bool | None = None
) -> Any:
    """The Functional model of Keras 3, or of tf_keras, that `export` would write. It is checked."""
    if generation not in (2, 3):
        raise InteropError(f"generation is {generation!r}. Pass 3 for keras or 2 for tf_keras.")
    with quietly(), _refusals_of(f"Keras {generation}"):
        subject, model = build_keras(subject_of(module, example, lengths), generation)
        check_whole(subject, keras_target(model, subject), f"Keras {generation}")
    for layer in model.layers:  # The check has run a stateful layer on.
        if getattr(layer, "stateful", False):
            layer.reset_states()
    return model


def to_torch(module: Any) -> Any:
    """The `nn.LSTM`, `nn.GRU` or `nn.RNN`, in eval mode, that computes what a cell or layer does.

    It has `batch_first=True` unless the layer is time-major. An LSTM's state is `(h, c)` there.
    """
    layer = _one_layer(module, "to_torch")
    converted = torch.network(layer).module()

    def run(inputs: list[np.ndarray], lengths: np.ndarray) -> list[np.ndarray]:
        return [torch.run(converted, inputs[0], lengths)[0]]

    check_layers({"rnn": layer}, run, "PyTorch")
    return converted


def to_cudnn(module: Any) -> np.ndarray:
    """cuDNN's flat buffer for a cell or layer. Biases that can be summed are in the first set.

    Example:
        >>> interop.to_cudnn(jaxrnn.GRUCell(2, 5, rngs=nnx.Rngs(0))).shape
        (135,)
    """
    return cudnn_buffer(_one_layer(module, "to_cudnn"))


@contextmanager
def _refusals_of(target: str) -> Iterator[None]:
    """Other frameworks refuse a model with exceptions of any class."""
    try:
        yield
    except (InteropError, OSError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"The export to {target} failed ({in_brief(error)}). Try another format, or one layer."
        ) from error


def _one_layer(module: Any, function: str) -> Layer:
    layer = as_layer(inference_copy(module))
    if layer is None:
        raise UnsupportedError(
            f"{function} takes a cell or a layer, and not a whole {type(module).__name__}. Pass "
            "one of its recurrent layers, or write all its weights with export(model, 'model.pt')."
        )
    return describe_layer(layer)
