"""Writes modules in other frameworks' formats, exactly or not at all."""

from __future__ import annotations

import gc
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import safe_open

import jaxrnn
from interop._description import Layer
from interop._destinations import TITLES, Format, check_destination, choose_format
from interop._errors import InteropError, UnsupportedError
from interop._extras import require
from interop._quiet import in_brief, quietly
from interop._source import Description
from interop.describe import Subject, as_layer, describe_layer, inference_copy, subject_of
from interop.describe._layers import check_module
from interop.writers import saved_model, tf1, torch
from interop.writers._checks import check_layers, check_whole, keras_target
from interop.writers.keras import build_model
from jaxrnn.persistence import atomic_path
from jaxrnn.persistence._tensors import named_arrays, to_stored

_LARGE_BYTES = 32 << 20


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
        line = (
            f"Wrote {self.path} ({TITLES[self.format]}). Largest difference in {self.target}: "
            f"{self.largest_difference:.1e}."
        )
        return [line, *self.notes]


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
            return Export(path, chosen, *_write_jaxrnn(module, staged))
        subject = subject_of(module, example, lengths, optional_lengths=chosen == "saved_model")
        writers: dict[Format, Callable[[], tuple[str, float]]] = {
            "keras3": lambda: _write_keras(subject, staged, 3),
            "keras2": lambda: _write_keras(subject, staged, 2),
            "saved_model": lambda: _write_saved_model(subject, staged),
            "tf1": lambda: _write_tf1(subject, staged, lstm_scope),
            "torch": lambda: _write_torch(subject, staged),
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
        subject = subject_of(module, example, lengths)
        model = _build_keras(subject, generation)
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
    return torch.cudnn_buffer(_one_layer(module, "to_cudnn"))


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


def _write_jaxrnn(module: Any, staged: Path) -> tuple[str, float]:
    """`save` rebuilds the module from the file's config itself; this reads the weights back."""
    try:
        jaxrnn.save(module, staged)
    except (TypeError, ValueError) as error:
        raise InteropError(str(error)) from error
    with safe_open(staged, "numpy", backend="pread") as file:
        for name, array in named_arrays(module).items():
            both = to_stored(name, array)[0], file.get_tensor(name)
            if len({zlib.crc32(side.reshape(-1).view("B").data) for side in both}) > 1:
                raise InteropError(f"{staged.name} was not read back as written. Check the disk.")
    return "jaxrnn", 0.0


def _build_keras(subject: Subject, generation: int) -> Any:
    graph = subject.graph()
    return build_model(generation, graph, subject.ports, callers_mask=subject.lengths_as_mask)


def _write_keras(subject: Subject, staged: Path, generation: int) -> tuple[str, float]:
    _build_keras(subject, generation).save(str(staged))
    if staged.stat().st_size > _LARGE_BYTES:
        gc.collect()  # Keras's objects refer to each other, and would keep their weights.
    package = require("keras" if generation == 3 else "tf_keras", "Exporting to Keras")
    loaded = package.models.load_model(str(staged), compile=False)
    name = f"Keras {package.__version__}"
    _note_left_out(subject)
    return name, check_whole(subject, keras_target(loaded, subject), name)


def _write_saved_model(subject: Subject, staged: Path) -> tuple[str, float]:
    tf = require("tensorflow", "Exporting a SavedModel")
    subject, name = saved_model.with_free_axes(subject), f"TensorFlow {tf.__version__}"
    made_of = saved_model.write(subject, staged)
    try:
        with tf.device("CPU"):
            largest = check_whole(subject, saved_model.run(staged, subject.ports), name)
    except UnsupportedError:
        if not subject.pads_arbitrarily or subject.description is None:
            raise
        # The model reads Flax's outputs past a row's length, which only JAX's own program has.
        shutil.rmtree(staged)
        return _write_saved_model(replace(subject, description=None, only_layer=None), staged)
    subject.notes.append(f"It is made of {made_of}.")
    _note_left_out(subject)
    return name, largest


def _write_tf1(subject: Subject, staged: Path, lstm_scope: str) -> tuple[str, float]:
    description = subject.described()
    name = f"TensorFlow {require('tensorflow', 'Exporting a TF1 checkpoint').__version__}"
    keeps_names = len(description.layers) > 1 or description.format.startswith("TF1")
    scopes = {key if keeps_names else None: layer for key, layer in description.layers.items()}
    ends = tf1.write_checkpoint(scopes, description.tensors, staged, lstm_scope)
    _note_weights_only(subject, description)
    return name, check_layers(
        description.layers, lambda *inputs: tf1.run_checkpoint(staged, ends, *inputs), name
    )


def _write_torch(subject: Subject, staged: Path) -> tuple[str, float]:
    description = subject.described()
    name = f"PyTorch {require('torch', 'Exporting to PyTorch').__version__}"
    is_alone = len(description.layers) == 1 and not description.tensors
    networks = {
        "" if is_alone else f"{key}.": torch.network(layer)
        for key, layer in description.layers.items()
    }
    others, unchanged = torch.other_tensors(description)
    torch.write(staged, networks, others)

    def run(inputs: list[np.ndarray], lengths: np.ndarray) -> list[np.ndarray]:
        modules = (n.module(torch.read_state(staged, p, n.arrays)) for p, n in networks.items())
        return [torch.run(one, x, lengths)[0] for one, x in zip(modules, inputs, strict=True)]

    subject.notes += [f"Load {f'{p}* ' if p else 'it '}into {n}." for p, n in networks.items()]
    _note_weights_only(subject, description)
    if unchanged and not description.format.startswith("PyTorch"):
        subject.notes.append(f"These keep their names and layout: {_listed(unchanged)}.")
    return name, check_layers(description.layers, run, name)


def _note_left_out(subject: Subject) -> None:
    description = subject.description
    if description is None or description.graph is None:
        return
    used = {f"{o.name}/{weight}" for o in description.graph.operations() for weight in o.weights}
    if unused := [name for name in description.tensors if name not in used]:
        subject.notes.append(
            f"The source does not say how it uses {_listed(unused)}, so these are left out. "
            "A .safetensors file keeps every tensor."
        )


def _note_weights_only(subject: Subject, description: Description) -> None:
    if description.tensors:
        subject.notes.append("It holds all the weights, but only the recurrent layers were run.")


def _listed(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
