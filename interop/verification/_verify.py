"""Records what the source computes, and holds a converted model to that."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import jax
import numpy as np

from interop._description import Layer
from interop._errors import InteropError
from interop._load import _as_path, load
from interop._parts import cells_of
from interop._probes import TOLERANCE, difference, length_mask, why_it_cannot_run
from interop._quiet import quietly
from interop._source import Hints
from interop.describe import as_layer, describe_layer, inference_copy
from interop.model import Model
from interop.model._build import build_layer
from interop.readers import native
from interop.verification._recording import LayerRecording, Recording, Run, Source, record_layer
from interop.verification._report import Comparison, Verification

# The module that runs each format, by the first word of the format's name.
_FRAMEWORKS = {"Keras": "keras", "PyTorch": "torch", "ONNX": "onnx"}


def verify(
    source: str | os.PathLike[str],
    converted: Any = None,
    *,
    architecture: str | os.PathLike[str] | None = None,
    assume_defaults: bool = False,
    values: Mapping[str, Any] | None = None,
    layer: str | None = None,
    tolerance: float = TOLERANCE,
) -> Verification:
    """Runs a file in its own framework and compares `converted` with it, on seeded inputs.

    Each recurrent layer is compared on ragged rows from a non-zero carry, and then the whole model
    where Keras can run it. No code from the file is run. A mismatch raises nothing: test the
    result, or its `ok`, and print it to see what was and was not compared.

    Args:
        source: A file that `load` takes.
        converted: An `interop.Model`, a layer, layers by name, or a converted file. By default,
            what `load` makes of `source`.
        architecture, assume_defaults, values: As for `load`; they apply to `source`.
        layer: Compare this layer of `source` alone.
        tolerance: The largest error that passes.
    """
    if not 0 <= tolerance < math.inf:
        raise InteropError(f"The tolerance is {tolerance}. Give a small positive number.")
    options: dict[str, Any] = {"architecture": architecture, "assume_defaults": assume_defaults}
    if isinstance(converted, str | os.PathLike):
        converted = load(converted)
    recording = record(source, values=values, **options)
    if converted is None:
        converted = load(source, values=values, **options)
    return compare(recording, converted, layer=layer, tolerance=tolerance)


def record(
    source: str | os.PathLike[str],
    *,
    architecture: str | os.PathLike[str] | None = None,
    assume_defaults: bool = False,
    values: Mapping[str, Any] | None = None,
) -> Recording:
    """The first half of `verify`. Its result is small, whatever the size of the model."""
    hints = Hints(
        architecture=None if architecture is None else _as_path(architecture, "architecture"),
        values=values or {},
        assume_defaults=assume_defaults,
    )
    opened = Source(_as_path(source, "source"), hints)
    recording = Recording(opened.outline)
    with quietly():
        if native.recognises(opened.path):
            for name, layer in opened.layers().items():
                run = _runner(build_layer(layer))
                recording.layers[name] = record_layer(layer, "jaxrnn loading the file", run)
            return recording
        framework = _FRAMEWORKS.get(opened.outline.format.split()[0], "tensorflow")
        module = import_module(f"interop.verification._{framework}")
        with recording.attempt("The file"):
            getattr(module, f"record_{framework}")(opened, recording)
    return recording


def compare(
    recording: Recording, converted: Any, *, layer: str | None = None, tolerance: float = TOLERANCE
) -> Verification:
    """The second half of `verify`."""
    outline, gaps = recording.outline, list(recording.gaps)
    if layer is not None and layer not in outline.layers:
        raise InteropError(
            f"The source has no layer {layer!r}. Choose from {list(outline.layers)}."
        )
    names = list(outline.layers) if layer is None else [layer]
    layers, model = _parts_of(converted)
    counterparts = _counterparts({name: outline.layers[name] for name in names}, layers)
    whole = recording.model if layer is None else None
    comparisons = []
    for name in (name for name in names if name in recording.layers):
        recorded = recording.layers[name]
        if name in counterparts:
            run = recorded.thorough
            comparisons.append(_compare_layer(name, recorded, run, _runner(counterparts[name])))
        elif (
            model is not None and whole is None and len(model.blueprint.graph.inputs) == len(names)
        ):
            run = recorded.from_zeros._replace(carry=None)
            call = _runner_of_model(model, names.index(name))
            comparisons.append(_compare_layer(name, recorded, run, call))
        else:
            missing = "the converted model has no such layer"
            comparisons.append(Comparison(name, math.inf, missing, recorded.reference))
    if whole is not None and model is not None:
        what = f"outputs{' on padded inputs' * whole.padded}"
        error, what = _measured(
            lambda: (jax.tree.leaves(model(*whole.inputs)), whole.outputs), what
        )
        comparisons.append(Comparison(None, error, what, whole.reference))
    elif whole is not None:
        gaps.append("The whole model, because the converted one has layers only.")
    elif layer is not None:
        gaps.append(f"Everything but {layer!r}.")
    elif outline.tensors:
        gaps.append(f"The {len(outline.tensors)} tensors outside the recurrent layers.")
    gaps += [
        f"The layer {name!r}, which was not loaded: {why}" for name, why in outline.refused.items()
    ]
    if guessed := sorted({a.option for a in outline.assumptions}):
        gaps.append(f"What the file does not record, and both sides take on trust: {guessed}.")
    return Verification(tuple(comparisons), tuple(gaps), tolerance)


def _parts_of(converted: Any) -> tuple[dict[str, Any], Any]:
    """The layers in inference, and the whole model if there is one that runs."""
    if isinstance(converted, Mapping):
        return {name: as_layer(inference_copy(one)) for name, one in converted.items()}, None
    copy = inference_copy(converted)
    if isinstance(copy, Model):
        graph = copy.blueprint.graph
        return dict(copy.layers), None if graph is None or why_it_cannot_run(graph) else copy
    if (layer := as_layer(copy)) is None:
        raise InteropError(
            f"verify cannot tell which parts of a {type(converted).__name__} stand for the "
            "source's layers. Pass a dict of its layers by the source's names."
        )
    return {"": layer}, None


def _counterparts(source: Mapping[str, Layer], layers: dict[str, Any]) -> dict[str, Any]:
    """By name or, since other formats restrict names, by position."""
    if len(source) == len(layers) and source.keys() != layers.keys():
        return dict(zip(source, layers.values(), strict=True))
    # An export may split a stack, and then gives the stack's name to its first layer.
    is_split = len(layers) > len(source) and any(
        len(cells_of(describe_layer(layers[name]))) < len(cells_of(source[name]))
        for name in source.keys() & layers.keys()
    )
    return {} if is_split else layers


def _compare_layer(
    name: str, recorded: LayerRecording, run: Run, call: Callable[..., Any]
) -> Comparison:
    def results() -> tuple[list[Any], list[Any]]:
        carry, outputs = call(run.inputs, run.lengths, run.initial_carry)
        if run.outputs is None:
            return carry, run.carry or []
        return [outputs, *(carry if run.carry else [])], [run.outputs, *(run.carry or [])]

    parts = ["outputs"] * (run.outputs is not None) + ["final carry"] * bool(run.carry)
    rows = "whole rows" if run.lengths is None or np.ptp(run.lengths) == 0 else "ragged rows"
    start = "a non-zero carry" if run.initial_carry else "a zero carry"
    error, what = _measured(results, f"{' and '.join(parts)} on {rows} from {start}")
    return Comparison(name, error, what, recorded.reference)


def _measured(results: Callable[[], tuple[Any, Any]], what: str) -> tuple[float, str]:
    try:
        with jax.default_matmul_precision("highest"):
            return difference(*results()), what
    except (TypeError, ValueError) as error:  # Another model altogether.
        return math.inf, f"it does not take the source's inputs ({str(error)[:200]!r})"


def _runner(layer: Any) -> Callable[..., Any]:
    def run(inputs: np.ndarray, lengths: Any, carry: Any) -> tuple[Any, Any]:
        def call(start: Any) -> Any:
            options = {"time_major": False, "return_carry": True}
            return layer(inputs, seq_lengths=lengths, initial_carry=start, **options)

        start = carry and jax.tree.unflatten(
            jax.tree.structure(jax.eval_shape(call, None)[0]), carry
        )
        with jax.default_matmul_precision("highest"):
            final, outputs = call(start)
        return jax.tree.leaves(final), np.concatenate(jax.tree.leaves(outputs), -1)

    return run


def _runner_of_model(model: Any, position: int) -> Callable[..., Any]:
    """One layer of the source as one input and output of an export that has split it up."""

    def run(inputs: np.ndarray, lengths: Any, carry: None) -> tuple[Any, Any]:
        batch, steps = inputs.shape[:2]
        arrays = [np.zeros((batch, steps, one.shape[-1])) for one in model.blueprint.graph.inputs]
        arrays[position] = inputs
        masks = None if lengths is None else [length_mask(lengths, steps)] * len(arrays)
        mask = masks[0] if masks and len(masks) == 1 else masks
        return [], jax.tree.leaves(model(*arrays, mask=mask))[position]

    return run
