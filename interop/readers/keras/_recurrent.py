"""The configs of Keras's recurrent layers, cells and `Bidirectional`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from interop._description import (
    AnyCell,
    Bidirectional,
    Cell,
    Dropout,
    Kind,
    Layer,
    MultiCell,
    Recurrent,
)
from interop._errors import UnsupportedError
from interop._gates import gate_count
from interop._keras_words import FLAGS, KINDS, MERGES
from interop.readers.keras._cells import KERAS1_GATES, fuse_gates, keras_cell
from interop.readers.keras._config import Options, activation_name, is_from_keras
from interop.readers.keras._keras1 import upgrade
from interop.readers.keras._layers import activation
from interop.readers.keras._plan import Member, Plan, Slot, owned
from interop.readers.keras._writer import Writer

_CUDNN: dict[str, Kind] = {"CuDNNLSTM": "lstm", "CuDNNGRU": "gru"}
CELLS = (*(f"{name}Cell" for name in KINDS), "StackedRNNCells")
RECURRENT = (*KINDS, *_CUDNN, "RNN", "Bidirectional")

Path = tuple[str | Member, ...]
# Cells made so far, by their arrays and options, so that a shared cell stays one object.
Made = dict[Any, Cell]


@dataclass(frozen=True)
class CellPlan:
    """The weights that a cell needs, and how to make it from the next arrays."""

    slots: list[Slot]
    make: Callable[[Iterator[np.ndarray], Made], AnyCell]


@dataclass(frozen=True)
class _Direction:
    cell: CellPlan
    options: dict[str, Any]
    go_backwards: bool
    time_major: bool


def plan_recurrent(plan: Plan, config: Options) -> None:
    """Fills in `plan`, whose class is one of `RECURRENT`."""
    if plan.class_name == "Bidirectional":
        _plan_bidirectional(plan, config)
    else:
        only = _direction(plan.class_name, config, ())
        plan.slots, plan.options = only.cell.slots, only.options
        plan.make_layer = lambda arrays, made: Recurrent(
            only.cell.make(arrays, made), reverse=only.go_backwards, time_major=only.time_major
        )
    plan.kind, plan.frozen = "recurrent", not _trains(config.config)
    plan.keeps_mask = plan.options["return_sequences"] and config.writer.sequences_keep_mask


def _trains(config: Mapping[str, Any]) -> bool:
    """Whether any weight does. `Bidirectional(LSTM(trainable=False))` has the flag inside only."""
    parts = [config[key] for key in ("layer", "backward_layer", "cell") if config.get(key)]
    inner = [_trains(part["config"]) for part in (*parts, *config.get("cells", ()))]
    return bool(config.get("trainable", True)) and any(inner or [True])


def _plan_bidirectional(plan: Plan, config: Options) -> None:
    writer, custom_backward = config.writer, config.get("backward_layer")
    config.expect("merge_mode", *MERGES)
    merge = MERGES[config["merge_mode"]]
    entries = {
        "forward_layer": config["layer"],
        "backward_layer": custom_backward or config["layer"],
    }
    directions = []
    for attribute, entry in entries.items():
        class_name, inner = _open(entry, writer, RECURRENT[:-1])
        directions.append(_direction(class_name, inner, (attribute,)))
        inner.finish()
    forward, backward = directions
    if custom_backward and forward.go_backwards == backward.go_backwards:
        raise UnsupportedError("its directions have the same go_backwards")
    if forward.go_backwards and forward.options["unroll"]:
        raise UnsupportedError("its forward layer has both go_backwards and unroll")
    if forward.time_major != backward.time_major or (
        forward.options["unroll"] != backward.options["unroll"]
    ):
        raise UnsupportedError("its directions differ in time_major or unroll")

    def make_layer(arrays: Iterator[np.ndarray], made: Made) -> Layer:
        cells = forward.cell.make(arrays, made), backward.cell.make(arrays, made)
        return Bidirectional(*cells, merge=merge, time_major=forward.time_major)

    # Both directions may have one config, but they never have one set of weights.
    plan.slots = [
        replace(slot, owner=f"{plan.name}/{slot.path[0]}/{slot.owner}")
        for slot in forward.cell.slots + backward.cell.slots
    ]
    plan.make_layer, plan.options = make_layer, forward.options
    if forward.go_backwards:
        plan.options["flips_input"] = True
    if writer.has_zero_outputs:
        plan.options["masked_outputs"] = "zeros" if plan.options["return_sequences"] else "previous"


def _open(entry: Mapping[str, Any], writer: Writer, known: tuple[str, ...]) -> tuple[str, Options]:
    class_name, config = entry["class_name"], entry["config"]
    if class_name not in known or not is_from_keras(entry):
        raise UnsupportedError(f"it holds a {class_name}, which jaxrnn does not implement")
    if writer.dialect == "keras1":
        class_name, config = upgrade(class_name, config)
    return class_name, Options(config, writer)


def _direction(class_name: str, config: Options, path: Path) -> _Direction:
    if class_name == "RNN":
        cell = plan_cell(config["cell"], config.writer, (*path, "cell"))
    elif class_name in _CUDNN:
        cell = _one_cell(_CUDNN[class_name], config, path, cudnn=True)
    else:
        cell = _one_cell(KINDS[class_name], config, (*path, "cell"))
    options: dict[str, Any] = {flag: bool(config.get(flag)) for flag in FLAGS}
    if config.get("zero_output_for_mask"):
        options["masked_outputs"] = "zeros"
    else:
        repeats_state = config.writer.repeats_state and not options["unroll"]
        options["masked_outputs"] = "state" if repeats_state else "previous"
    backwards, time_major = bool(config.get("go_backwards")), bool(config.get("time_major"))
    return _Direction(cell, options, backwards, time_major)


def plan_cell(entry: Mapping[str, Any], writer: Writer, path: Path = ()) -> CellPlan:
    """Of an entry whose class is one of `CELLS`."""
    class_name, config = _open(entry, writer, CELLS)
    if class_name != "StackedRNNCells":
        cell = _one_cell(KINDS[class_name.removesuffix("Cell")], config, path)
    else:
        classes = tuple(inner["class_name"] for inner in config["cells"])
        members = [
            plan_cell(inner, writer, (*path, "cells", Member(position, classes)))
            for position, inner in enumerate(config["cells"])
        ]
        cell = CellPlan(
            [slot for member in members for slot in member.slots],
            lambda arrays, made: MultiCell(tuple(member.make(arrays, made) for member in members)),
        )
    config.finish()
    return cell


def _one_cell(kind: Kind, config: Options, path: Path, *, cudnn: bool = False) -> CellPlan:
    units = config["units"]
    options: dict[str, Any] = {}
    if not cudnn:
        options["activation_fn"] = _cell_activation(config, "activation")
        if kind != "simple":
            options["gate_fn"] = _cell_activation(config, "recurrent_activation")
        if kind == "gru":
            options["reset_after"] = bool(config.get("reset_after"))
    # Keras clips both rates to [0, 1], and drops nothing at 1.
    rates = [config.get(key) or 0.0 for key in ("dropout", "recurrent_dropout")]
    input_rate, state_rate = (float(rate) if 0 < rate < 1 else 0.0 for rate in rates)

    by_gate = kind != "simple" and config.writer.dialect == "keras1"
    by_gate = config.get("consume_less") != "gpu" and by_gate
    width = units if by_gate else units * gate_count(kind)
    slots = [Slot("kernel", (None, width)), Slot("recurrent_kernel", (units, width))]
    if config.get("use_bias", True):
        slots.append(Slot("bias", (width,) if by_gate else None))
    if by_gate:
        slots *= len(KERAS1_GATES[kind])

    def make(arrays: Iterator[np.ndarray], made: Made) -> AnyCell:
        own = [next(arrays) for _ in slots]
        identity = (*map(id, own), *options.values())
        if identity not in made:
            made[identity] = keras_cell(
                kind, *(fuse_gates(kind, own) if by_gate else own), **options
            )
        if not (input_rate or state_rate):
            return made[identity]
        return Dropout(made[identity], input_rate, state_rate=state_rate, variational=True)

    return CellPlan(owned(slots, config.config, path), make)


def _cell_activation(config: Options, key: str) -> str:
    value = activation(config, key)
    if isinstance(value, str):
        return value
    # An activation layer will do where it equals a named function.
    options = value["options"]
    if options == {"alpha": 1.0}:
        return "elu"
    names = {(0.0, 0.0, None): "relu", (0.0, 0.0, 6.0): "relu6", (0.2, 0.0, None): "leaky_relu"}
    slope = round(options.get("negative_slope", -1), 7)  # Keras stores it as a float32.
    form = slope, options.get("threshold"), options.get("max_value")
    return activation_name(names.get(form, f"{value['kind']} with {options}"), config.writer)
