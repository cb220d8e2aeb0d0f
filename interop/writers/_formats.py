"""Writes one file of each format and runs it in its framework.

Each `write_` function gives the release that ran the file and the largest difference.
"""

from __future__ import annotations

import gc
import shutil
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

import jaxrnn
from interop._errors import InteropError, UnsupportedError
from interop._extras import require, require_keras
from interop._source import Description
from interop.describe import Subject
from interop.writers import saved_model, tf1, torch
from interop.writers._checks import check_layers, check_whole
from interop.writers._free_axes import build_with_free_axes
from interop.writers.keras import build_model, keras_target
from jaxrnn.persistence._tensors import named_arrays, to_stored

_LARGE_BYTES = 32 << 20


def write_jaxrnn(module: Any, staged: Path) -> tuple[str, float]:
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


def build_keras(subject: Subject, generation: int) -> tuple[Subject, Any]:
    """The subject with the inputs that the model has, and the model."""

    def build(one: Subject) -> Any:
        return build_model(generation, one.graph(), one.ports, callers_mask=one.lengths_as_mask)

    return build_with_free_axes(subject, build, as_keras=True)


def write_keras(subject: Subject, staged: Path, generation: int) -> tuple[str, float]:
    subject, model = build_keras(subject, generation)
    model.save(str(staged))
    del model
    if staged.stat().st_size > _LARGE_BYTES:
        gc.collect()  # Keras's objects refer to each other, and would keep their weights.
    package = require_keras(generation, "Exporting to Keras")
    loaded = package.models.load_model(str(staged), compile=False)
    name = f"Keras {package.__version__}"
    _note_left_out(subject)
    return name, check_whole(subject, keras_target(loaded, subject), name)


def write_saved_model(subject: Subject, staged: Path) -> tuple[str, float]:
    tf = require("tensorflow", "Exporting a SavedModel")
    name, write = f"TensorFlow {tf.__version__}", partial(saved_model.write, path=staged)
    subject, made_of = build_with_free_axes(subject, write, as_keras=False)
    try:
        with tf.device("CPU"):
            largest = check_whole(subject, saved_model.run(staged, subject.ports), name)
    except UnsupportedError:
        if not subject.pads_arbitrarily or subject.description is None:
            raise
        # The model reads Flax's outputs past a row's length, which only JAX's own program has.
        shutil.rmtree(staged)
        return write_saved_model(replace(subject, description=None, only_layer=None), staged)
    subject.notes.append(f"It is made of {made_of}.")
    _note_left_out(subject)
    return name, largest


def write_tf1(subject: Subject, staged: Path, lstm_scope: str) -> tuple[str, float]:
    description = subject.described()
    name = f"TensorFlow {require('tensorflow', 'Exporting a TF1 checkpoint').__version__}"
    keeps_names = len(description.layers) > 1 or description.format.startswith("TF1")
    scopes = {key if keeps_names else None: layer for key, layer in description.layers.items()}
    ends = tf1.write_checkpoint(scopes, description.tensors, staged, lstm_scope)
    _note_weights_only(subject, description)
    return name, check_layers(
        description.layers, lambda *inputs: tf1.run_checkpoint(staged, ends, *inputs), name
    )


def write_torch(subject: Subject, staged: Path) -> tuple[str, float]:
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
        state = torch.load(staged)
        modules = (n.module({key: state[p + key] for key in n.arrays}) for p, n in networks.items())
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
