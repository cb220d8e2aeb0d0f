"""cuDNN's flat buffer, whose pieces are PyTorch's parameters."""

from __future__ import annotations

import numpy as np

from interop._cudnn_layout import buffer_layout
from interop._description import Layer
from interop._errors import cannot_express
from interop.writers.torch import network


def cudnn_buffer(layer: Layer) -> np.ndarray:
    found = network(layer, "cuDNN")
    if found.kind == "simple" or "proj_size" in found.options:
        raise cannot_express(
            "cuDNN", "anything but a plain LSTM or GRU in a buffer that from_cudnn reads", "PyTorch"
        )
    names = ("input_size", "hidden_size", "num_layers", "bidirectional")
    layout = buffer_layout(found.kind, *(found.options[name] for name in names))
    dtype = found.arrays["weight_ih_l0"].dtype
    pieces = (found.arrays.get(name, np.zeros(shape, dtype)) for name, shape in layout)
    return np.concatenate([piece.ravel() for piece in pieces])
