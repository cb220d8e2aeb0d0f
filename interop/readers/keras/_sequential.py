"""Rewrites a Sequential's config as that of the Functional model that it equals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from interop.readers.keras._config import dtype_policy


def as_functional(config: Any) -> dict[str, Any]:
    layers: list[dict[str, Any]] = []
    inputs: list[list[Any]] = []

    def chain(config: Any) -> list[Any]:
        entries = list(config if isinstance(config, list) else config["layers"])
        first = entries[0]
        if first["class_name"] == "Merge" and "layers" in first["config"]:  # Keras 1's branches.
            feed = [chain(branch["config"]) for branch in first["config"]["layers"]]
        else:
            if first["class_name"] == "InputLayer":
                entries.pop(0)
            else:
                first = _implied_input(config, first, f"input_{len(inputs)}")
            feed = [append(first, [])]
            inputs.extend(feed)
        for entry in entries:
            feed = [append(entry, [feed])]
        return feed[0]

    def append(entry: Mapping[str, Any], inbound: list[Any]) -> list[Any]:
        # Positions stand for names, which a Sequential does not need to keep apart.
        key = f"{len(layers)}"
        layers.append({**entry, "key": key, "inbound_nodes": inbound})
        return [key, 0, 0]

    output = chain(config)
    rest = {} if isinstance(config, list) else config
    return {**rest, "layers": layers, "input_layers": inputs, "output_layers": [output]}


def _implied_input(config: Any, first: Mapping[str, Any], name: str) -> dict[str, Any]:
    options = first["config"] if isinstance(first["config"], Mapping) else {}
    shape = options.get("batch_input_shape")
    if shape is None and isinstance(config, Mapping):
        shape = config.get("build_input_shape")
    dtype = options.get("input_dtype") or dtype_policy(options)
    if not isinstance(shape, list) or any(isinstance(size, list | dict) for size in shape):
        shape = None
    implied = {"name": name, "batch_input_shape": shape, "dtype": dtype}
    return {"class_name": "InputLayer", "config": implied}
