"""Holds a converted model to what the source computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from interop._description import Layer
from interop._errors import InteropError, in_brief
from interop._names import plain_name
from interop._parts import cells_of
from interop._probes import difference, length_mask
from interop._tolerance import TOLERANCE
from interop.describe import as_layer, describe_layer, inference_copy
from interop.model import Model
from interop.verification._recording import LayerRecording, Recording, Run
from interop.verification._report import Comparison, Verification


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
            comparisons.append(_compare_layer(name, recorded, run, runner_of(counterparts[name])))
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
        return dict(copy.layers), None if graph is None or graph.why_it_cannot_run() else copy
    if (layer := as_layer(copy)) is None:
        raise InteropError(
            f"verify cannot tell which parts of a {type(converted).__name__} stand for the "
            "source's layers. Pass a dict of its layers by the source's names."
        )
    return {"": layer}, None


def _counterparts(source: Mapping[str, Layer], layers: dict[str, Any]) -> dict[str, Any]:
    """By name or, since other formats restrict names, by position."""
    if len(source) == len(layers) and source.keys() != layers.keys():
        if set(map(plain_name, source)) == layers.keys():  # Keras may have reordered them.
            return {name: layers[plain_name(name)] for name in source}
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
        return math.inf, f"it does not take the source's inputs ({in_brief(error)!r})"


def runner_of(layer: Any) -> Callable[..., Any]:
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
