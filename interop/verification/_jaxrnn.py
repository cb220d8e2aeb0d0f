"""Runs one of jaxrnn's own files, as the reference for what was exported from it."""

from __future__ import annotations

from interop import _native as native
from interop.describe import subject_of
from interop.model._build import build_layer
from interop.verification._compare import runner_of
from interop.verification._recording import Recording, check_runnable, record_layer, record_model
from interop.verification._source import Source

_REFERENCE = "jaxrnn loading the file"


def record_jaxrnn(source: Source, recording: Recording) -> None:
    for name, layer in source.layers().items():
        recording.layers[name] = record_layer(layer, _REFERENCE, runner_of(build_layer(layer)))
    if (graph := source.outline.graph) is not None:
        with recording.attempt("The whole model"):
            check_runnable(graph)
            run = subject_of(native.load(source.path, source.hints())).run
            recording.model = record_model(graph, _REFERENCE, run)
