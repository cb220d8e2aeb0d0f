"""Runs the layers of TensorFlow's files: in their own graph, or else in TensorFlow's cells."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from interop._description import Layer
from interop._errors import UnsupportedError
from interop._extras import require
from interop.readers.tensorflow._locate import locate
from interop.verification import _stored
from interop.verification._keras import generation_for, record_keras
from interop.verification._keras_layers import record_keras_layer
from interop.verification._recording import LayerRecording, Recording, record_layer
from interop.verification._source import Source
from interop.verification._tf1_graph import GraphRunner, graph_runners
from interop.writers import tf1


def record_tensorflow(source: Source, recording: Recording) -> None:
    outline = source.outline
    runners = {} if outline.graph else graph_runners(source.path, source.hints())
    if outline.format.startswith("TF2") and not runners:
        record_keras(source, recording)
        return
    for name, layer in source.layers().items():
        with recording.attempt(f"The layer {name!r}"):
            if name in runners:
                try:
                    recording.layers[name] = _in_own_graph(layer, runners[name])
                    continue
                except UnsupportedError as problem:
                    recording.gaps.append(f"The graph of {name!r} itself. {problem}")
            recording.layers[name] = _rebuilt(source, name, layer)


def _in_own_graph(layer: Layer, runner: GraphRunner) -> LayerRecording:
    return record_layer(
        layer,
        f"{_tensorflow_release()} running the file's graph",
        runner,
        batch=runner.batch,
        steps=runner.steps,
        takes_lengths=runner.takes_lengths,
        takes_carry=runner.takes_carry,
    )


def _rebuilt(source: Source, name: str, layer: Layer) -> LayerRecording:
    prefix = locate(source.path).prefix
    stored = _stored.in_checkpoint(prefix) if prefix else []
    if not source.outline.format.startswith("TF2"):
        with suppress(UnsupportedError):
            return _in_tf1_cells(source, name, layer, stored)
    return record_keras_layer(layer, None, stored, generation_for(layer, ""))


def _in_tf1_cells(
    source: Source, name: str, layer: Layer, stored: list[_stored.Stored]
) -> LayerRecording:
    """Each variable takes the stored tensor of its name, or else the one with its values."""
    by_key = {one.key: one for one in stored}
    own = [key for key in by_key if key.startswith(f"{name}/")]
    scope = next((s for s in tf1.LSTM_SCOPES if any(f"/{s}/" in key for key in own)), "lstm_cell")
    asked = [a for a in source.outline.assumptions if (a.layer, a.option) == (name, "forget_bias")]
    with tf1.session() as session:
        v1 = require("tensorflow", "Verifying").compat.v1
        builder = tf1.Tf1Graph(scope, float(asked[0].value) if asked else 0.0, takes_carry=True)
        inputs, lengths = tf1.placeholder_for(layer), v1.placeholder(v1.int32, [None])
        outputs = builder.run(layer, inputs, lengths, tf1.variable_name(name))
        values, independent = builder.values, True
        for key, array in values.items():
            # A forget bias that was not asked for is the graph's, and is in our bias already.
            named = by_key.get(key) if asked or "cudnn" in key or "lstm" not in key else None
            alike = (one for one in stored if _stored.holds_values_of(one, array))
            found = named if named and named.shape == array.shape else next(alike, None)
            values[key] = array if found is None else found.read()
            independent &= found is not None
        tf1.assign(session, values)

        def run(sequences: np.ndarray, counts: np.ndarray, carry: list[np.ndarray]) -> Any:
            feed = dict(zip(builder.initial_carry, carry, strict=True))
            return session.run(
                (builder.carry, outputs), {inputs: sequences, lengths: counts, **feed}
            )

        arrays = "the file's arrays" if independent else "jaxrnn's arrays"
        cells = f"the cells of {_tensorflow_release()}"
        return record_layer(
            layer, f"{cells} with {arrays} and the options that jaxrnn settled on", run
        )


def _tensorflow_release() -> str:
    return f"TensorFlow {require('tensorflow', 'Verifying').__version__}"
