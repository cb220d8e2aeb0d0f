"""Writes a TF1 checkpoint with its graph, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from interop._description import Layer
from interop.writers.tf1._graph import (
    Tf1Graph,
    assign,
    placeholder_for,
    session,
    tensorflow,
    variable_name,
)


def write_checkpoint(
    layers: Mapping[str | None, Layer],
    tensors: Mapping[str, np.ndarray],
    prefix: Path,
    lstm_scope: str,
) -> list[tuple[str, str]]:
    """Writes each layer under its scope, and a .meta graph. Gives their inputs' and outputs' names.

    The graph is fed `lengths:0` too.
    """
    with session() as active:
        tf, builder, ends = tensorflow().compat.v1, Tf1Graph(lstm_scope), []
        lengths = tf.placeholder(tf.int32, [None], name="lengths")
        for scope, layer in layers.items():
            inputs = placeholder_for(layer)
            outputs = builder.run(layer, inputs, lengths, scope and variable_name(scope))
            ends.append((inputs.name, tf.identity(outputs, name="outputs").name))
        values = builder.values
        for name, array in tensors.items():
            blank = functools.partial(tf.zeros, array.shape, array.dtype)
            values[tf.Variable(blank, name=variable_name(name)).op.name] = array
        assign(active, values)
        saver = tf.train.Saver(save_relative_paths=True)
        saver.save(active, str(prefix), write_state=False)
    return ends


def run_checkpoint(
    prefix: Path, ends: list[tuple[str, str]], inputs: list[np.ndarray], lengths: np.ndarray
) -> list[np.ndarray]:
    with session() as active:
        saver = tensorflow().compat.v1.train.import_meta_graph(f"{prefix}.meta")
        saver.restore(active, str(prefix))
        feed = {name: array for (name, _), array in zip(ends, inputs, strict=True)}
        return active.run([name for _, name in ends], {**feed, "lengths:0": lengths})
