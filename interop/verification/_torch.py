"""Loads each recurrent module of a state dict into PyTorch's own class, and runs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from interop._description import Layer
from interop._extras import require
from interop._parts import cells_of
from interop.verification._recording import LayerRecording, Recording, record_layer
from interop.verification._source import Source
from interop.writers.torch import load, run


def record_torch(source: Source, recording: Recording) -> None:
    torch = require("torch", "Verifying a PyTorch state dict")
    tensors = dict(_flattened(load(source.path), ""))
    for name, layer in source.outline.layers.items():
        with recording.attempt(f"The layer {name!r}"):
            prefix = (
                f"{name}." if any(key.startswith(f"{name}.weight_ih") for key in tensors) else ""
            )
            own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            recording.layers[name] = _record(torch, layer, _module(torch, own, layer))


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "shape"):
        yield name.removesuffix("."), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(item, f"{name}{key}.")


def _module(torch: Any, tensors: Mapping[str, Any], layer: Layer) -> Any:
    """Sizes and kind are worked out again here, so that a fault in the reader shows."""
    suffix = "_l0" if "weight_ih" in tensors else ""  # A cell runs as a network of one layer.
    state = {
        k + suffix: v.float() for k, v in tensors.items() if k.startswith(("weight_", "bias_"))
    }
    rows, width = state["weight_ih_l0"].shape
    hidden = state.get("weight_hr_l0", state["weight_hh_l0"]).shape[1]
    options = {
        "num_layers": sum(key.startswith("weight_ih") and key[-1].isdigit() for key in state),
        "bias": "bias_ih_l0" in state,
        "bidirectional": "weight_ih_l0_reverse" in state,
    }
    if "weight_hr_l0" in state:
        options["proj_size"] = len(state["weight_hr_l0"])
    nonlinearity = {"nonlinearity": cells_of(layer)[0].activation_fn} if rows == hidden else {}
    cls = {1: torch.nn.RNN, 3: torch.nn.GRU, 4: torch.nn.LSTM}[rows // hidden]
    module = cls(width, hidden, batch_first=True, device="meta", **options, **nonlinearity)
    module.load_state_dict(state, assign=True)
    return module


def _record(torch: Any, layer: Layer, module: Any) -> LayerRecording:
    def call(inputs: np.ndarray, lengths: np.ndarray, carry: list[np.ndarray]) -> tuple[Any, Any]:
        if not isinstance(module, torch.nn.LSTM):
            outputs, h = run(module, inputs, lengths, torch.tensor(np.stack(carry)))
            return list(h.numpy()), outputs
        c, h = (torch.tensor(np.stack(carry[first::2])) for first in (0, 1))
        outputs, (h, c) = run(module, inputs, lengths, (h, c))
        return [leaf.numpy() for pair in zip(c, h, strict=True) for leaf in pair], outputs

    return record_layer(layer, f"PyTorch {torch.__version__} loading the file", call)
