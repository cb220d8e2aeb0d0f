"""Makes jaxrnn's modules from the description of recurrent layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxrnn
from interop import _description as described
from interop._parts import hidden_features, in_features

CELL_ARRAYS = (
    "kernel",
    "recurrent_kernel",
    "bias",
    "hidden_bias",
    "peepholes",
    "projection_kernel",
)

# The module made for each part so far, so that parts which share weights go on sharing them.
Built = dict[Any, Any]


def as_parameter(array: np.ndarray) -> jax.Array:
    """`array` on the default device. Without x64 enabled, JAX keeps float64 as float32."""
    # jnp.asarray would copy an unaligned array twice; waiting frees each buffer before the next.
    return jax.block_until_ready(jax.device_put(array))


def build_layer(layer: described.Layer, built: Built | None = None) -> Any:
    """The `RNN`, `Bidirectional` or `StackedRNN` that `layer` describes, in eval mode."""
    return _once(_new_layer, layer, built)


def build_cell(cell: described.AnyCell, built: Built | None = None) -> Any:
    """The cell that `cell` describes, in eval mode."""
    return _once(_new_cell, cell, built)


def _once(make: Callable[[Any, Built], Any], part: Any, built: Built | None) -> Any:
    built = {} if built is None else built
    if part not in built:
        built[part] = make(part, built)
    return built[part]


def _new_layer(layer: described.Layer, built: Built) -> Any:
    match layer:
        case described.Recurrent():
            return jaxrnn.RNN(
                build_cell(layer.cell, built),
                reverse=layer.reverse,
                keep_order=layer.keep_order,
                time_major=layer.time_major,
            )
        case described.Bidirectional():
            return jaxrnn.Bidirectional(
                jaxrnn.RNN(build_cell(layer.forward, built)),
                jaxrnn.RNN(build_cell(layer.backward, built)),
                merge_fn=layer.merge,
                time_major=layer.time_major,
            )
        case described.Stack():
            layers = [build_layer(inner, built) for inner in layer.layers]
            return jaxrnn.StackedRNN(layers, time_major=layers[0].time_major)


def _new_cell(cell: described.AnyCell, built: Built) -> Any:
    match cell:
        case described.MultiCell():
            return jaxrnn.MultiRNNCell([build_cell(inner, built) for inner in cell.cells])
        case described.Residual():
            return jaxrnn.ResidualWrapper(build_cell(cell.cell, built))
        case described.Dropout():
            return jaxrnn.DropoutWrapper(
                build_cell(cell.cell, built),
                input_rate=cell.input_rate,
                output_rate=cell.output_rate,
                state_rate=cell.state_rate,
                variational=cell.variational,
                deterministic=True,
            )
        case described.Cell():
            module = nnx.eval_shape(lambda: _blank_cell(cell))
            for name in CELL_ARRAYS:
                if (parameter := getattr(module, name, None)) is not None:
                    array = getattr(cell, name)
                    # A reset-after GRU may be described without its second bias.
                    array = np.zeros(parameter.shape, parameter.dtype) if array is None else array
                    setattr(module, name, nnx.Param(as_parameter(array)))
            return module


def _blank_cell(cell: described.Cell) -> Any:
    sizes = in_features(cell), hidden_features(cell)
    options: dict[str, Any] = {
        "activation_fn": cell.activation_fn,
        "use_bias": cell.bias is not None,
        "param_dtype": jax.dtypes.canonicalize_dtype(cell.kernel.dtype),
        "rngs": nnx.Rngs(0),
    }
    if cell.kind == "simple":
        return jaxrnn.SimpleRNNCell(*sizes, **options)
    if cell.kind == "gru":
        return jaxrnn.GRUCell(*sizes, gate_fn=cell.gate_fn, reset_after=cell.reset_after, **options)
    projection = cell.projection_kernel
    return jaxrnn.LSTMCell(
        *sizes,
        gate_fn=cell.gate_fn,
        use_peepholes=cell.peepholes is not None,
        projection_features=None if projection is None else projection.shape[1],
        cell_clip=cell.cell_clip,
        projection_clip=cell.projection_clip,
        **options,
    )
