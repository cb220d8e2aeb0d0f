"""The pieces of cuDNN's flat buffer of weights, under the names that PyTorch gives them."""

from __future__ import annotations

from interop._description import Kind
from interop._gates import gate_count


def suffixes(layer: int, bidirectional: bool) -> list[str]:
    """What ends the parameter names of each direction of one layer."""
    return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bidirectional]


def buffer_layout(
    kind: Kind,
    in_features: int,
    hidden_features: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    projection_features: int | None = None,
) -> list[tuple[str, tuple[int, ...]]]:
    """The name and shape of each row-major piece of the buffer: all matrices, then all biases."""
    rows = gate_count(kind) * hidden_features
    out_features = projection_features or hidden_features
    matrices: list[tuple[str, tuple[int, ...]]] = []
    biases: list[tuple[str, tuple[int, ...]]] = []
    for layer in range(num_layers):
        width = out_features * (1 + bidirectional) if layer else in_features
        for suffix in suffixes(layer, bidirectional):
            matrices.append((f"weight_ih{suffix}", (rows, width)))
            matrices.append((f"weight_hh{suffix}", (rows, out_features)))
            if projection_features:
                matrices.append((f"weight_hr{suffix}", (out_features, hidden_features)))
            biases += [(f"bias_ih{suffix}", (rows,)), (f"bias_hh{suffix}", (rows,))]
    return matrices + biases
