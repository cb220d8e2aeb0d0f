"""Described layers as TensorFlow 1's own cells in a graph, under their canonical variable names."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from interop._description import (
    AnyCell,
    Bidirectional,
    Cell,
    Layer,
    MultiCell,
    Recurrent,
    Residual,
)
from interop._errors import InteropError, UnsupportedError, cannot_express
from interop._extras import require
from interop._gates import reorder, split_biases
from interop._parts import (
    cells_of,
    hidden_features,
    in_features,
    is_time_major,
    levels_of,
    unusual_features,
    without_dropout,
)

# The forget bias that each class adds at run time unless it is told otherwise.
LSTM_SCOPES = {"lstm_cell": 1.0, "basic_lstm_cell": 1.0, "cudnn_compatible_lstm_cell": 0.0}
_ACTIVATIONS = (
    *("tanh", "sigmoid", "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu"),
    *("softplus", "softsign", "softmax", "log_softmax"),
)
_PURPOSE = "Running TensorFlow 1's cells"


class Tf1Graph:
    """Adds layers to the current graph.

    Attributes:
        values: The array for each variable so far, by the variable's name.
        initial_carry, carry: With `takes_carry`, placeholders for the leaves, and the final ones.
    """

    def __init__(
        self,
        lstm_scope: str = "lstm_cell",
        forget_bias: float | None = None,
        *,
        takes_carry: bool = False,
    ) -> None:
        if lstm_scope not in LSTM_SCOPES:
            raise InteropError(f"lstm_scope is {lstm_scope!r}. Choose from {list(LSTM_SCOPES)}.")
        self._tf = require("tensorflow", _PURPOSE).compat.v1
        # tf.compat.v1.nn.rnn_cell is this module, but only under TF_USE_LEGACY_KERAS=1.
        self._classes = require("tf_keras.api._v1.keras.__internal__.legacy.rnn_cell", _PURPOSE)
        self._lstm_scope = lstm_scope
        self._forget_bias = LSTM_SCOPES[lstm_scope] if forget_bias is None else forget_bias
        self._cells: list[tuple[Any, dict[str, np.ndarray]]] = []
        self._takes_carry = takes_carry
        self.initial_carry: list[Any] = []
        self.carry: list[Any] = []

    @property
    def values(self) -> dict[str, np.ndarray]:
        return {
            name: arrays[name.removeprefix(f"{cell.scope_name}/")]
            for cell, arrays in self._cells
            for name in (variable.name.removesuffix(":0") for variable in cell.weights)
        }

    def run(self, layer: Layer, inputs: Any, lengths: Any, scope: str | None = None) -> Any:
        """The outputs. Scopes are those of `dynamic_rnn` and its relatives, unless one is given."""
        levels = levels_of(layer)
        options = {"sequence_length": lengths, "dtype": inputs.dtype}
        options["time_major"] = is_time_major(layer)
        if all(isinstance(level, Recurrent) for level in levels):
            if any(level.reverse for level in levels):  # type: ignore[union-attr]
                _refuse("a layer that only reads backwards")
            cells = tuple(level.cell for level in levels)  # type: ignore[union-attr]
            cell = self._cell(cells[0] if len(cells) == 1 else MultiCell(cells))
            options["initial_state"] = self._start(cell, inputs)
            outputs, final = self._tf.nn.dynamic_rnn(cell, inputs, scope=scope, **options)
            self.carry += self._tf.nest.flatten(final)
            return outputs
        if len(levels) == 1:
            return self._both_ways(levels[0], inputs, scope, options)
        with self._tf.variable_scope(scope or "stack_bidirectional_rnn"):
            for position, level in enumerate(levels):
                with self._tf.variable_scope(f"cell_{position}"):
                    inputs = self._both_ways(level, inputs, None, options)
        return inputs

    def _both_ways(self, level: Layer, inputs: Any, scope: str | None, options: Any) -> Any:
        if not isinstance(level, Bidirectional):
            _refuse("a stack of one-way and two-way layers")
        if level.merge != "concat":
            _refuse(f"merge_fn={level.merge!r}")
        cells = self._cell(level.forward), self._cell(level.backward)
        starts = {
            f"initial_state_{side}": self._start(cell, inputs)
            for side, cell in zip(("fw", "bw"), cells, strict=True)
        }
        both_ways = self._tf.nn.bidirectional_dynamic_rnn
        outputs, finals = both_ways(*cells, inputs, scope=scope, **starts, **options)
        self.carry += self._tf.nest.flatten(finals)
        return self._tf.concat(outputs, 2)

    def _start(self, cell: Any, inputs: Any) -> Any:
        if not self._takes_carry:
            return None
        tf = self._tf
        leaves = [tf.placeholder(inputs.dtype, [None, n]) for n in tf.nest.flatten(cell.state_size)]
        self.initial_carry += leaves
        return tf.nest.pack_sequence_as(cell.state_size, leaves)

    def _cell(self, wrapped: AnyCell) -> Any:
        cell = without_dropout(wrapped)
        if isinstance(cell, MultiCell):
            return self._classes.MultiRNNCell([self._cell(inner) for inner in cell.cells])
        if isinstance(cell, Residual):
            return self._classes.ResidualWrapper(self._cell(cell.cell))
        assert isinstance(cell, Cell)
        if cell.kind != "simple" and cell.gate_fn != "sigmoid":
            _refuse(f"gate_fn={cell.gate_fn!r}")
        make = {"simple": self._simple, "lstm": self._lstm, "gru": self._gru}[cell.kind]
        self._cells.append(make(cell, self._activation(cell.activation_fn)))
        return self._cells[-1][0]

    def _activation(self, name: str) -> Callable[[Any], Any]:
        if name not in (*_ACTIVATIONS, "linear"):
            _refuse(f"activation_fn={name!r}")
        return self._tf.identity if name == "linear" else getattr(tensorflow().nn, name)

    def _simple(self, cell: Cell, activation: Any) -> tuple[Any, dict[str, np.ndarray]]:
        arrays = {"kernel": _fused_kernel(cell), "bias": split_biases(cell)[0]}
        return self._classes.BasicRNNCell(hidden_features(cell), activation=activation), arrays

    def _lstm(self, cell: Cell, activation: Any) -> tuple[Any, dict[str, np.ndarray]]:
        features, width = unusual_features(cell), hidden_features(cell)
        if self._lstm_scope == "cudnn_compatible_lstm_cell" and cell.activation_fn != "tanh":
            features.append(f"activation_fn={cell.activation_fn!r}")
        if features and self._lstm_scope != "lstm_cell":
            raise UnsupportedError(
                f"A {self._lstm_scope} cannot have {' and '.join(features)}. Leave lstm_scope out."
            )
        bias = split_biases(cell)[0].copy()
        bias[width : 2 * width] -= self._forget_bias
        arrays = {"kernel": _fused_kernel(cell), "bias": reorder(bias, "lstm", target="tf1")}
        if cell.peepholes is not None:
            arrays |= {f"w_{g}_diag": p for g, p in zip("ifo", cell.peepholes, strict=True)}
        if cell.projection_kernel is not None:
            arrays["projection/kernel"] = cell.projection_kernel
        made = self._classes.LSTMCell(
            width,
            use_peepholes=cell.peepholes is not None,
            cell_clip=cell.cell_clip,
            num_proj=None if cell.projection_kernel is None else len(cell.recurrent_kernel),
            proj_clip=cell.projection_clip,
            forget_bias=self._forget_bias,
            activation=activation,
            name=self._lstm_scope,
        )
        return made, arrays

    def _gru(self, cell: Cell, activation: Any) -> tuple[Any, dict[str, np.ndarray]]:
        width = hidden_features(cell)
        kernel, (bias, hidden_bias) = _fused_kernel(cell), split_biases(cell)
        gates, candidate = slice(2 * width), slice(2 * width, None)
        arrays = {"gates/kernel": kernel[:, gates], "gates/bias": bias[gates]}
        if not cell.reset_after:
            arrays |= {"candidate/kernel": kernel[:, candidate], "candidate/bias": bias[candidate]}
            return self._classes.GRUCell(width, activation=activation), arrays
        if cell.activation_fn != "tanh":
            feature = f"a reset-after GRU with activation_fn={cell.activation_fn!r}"
            _refuse(feature)
        arrays |= {
            "candidate/input_projection/kernel": cell.kernel[:, candidate],
            "candidate/input_projection/bias": bias[candidate],
            "candidate/hidden_projection/kernel": cell.recurrent_kernel[:, candidate],
            "candidate/hidden_projection/bias": hidden_bias[candidate],
        }
        shapes = {name: array.shape for name, array in arrays.items()}
        return _cudnn_compatible_gru(self._classes.GRUCell)(width, shapes), arrays


@contextmanager
def session() -> Iterator[Any]:
    """A session on the CPU, where float32 is not rounded to fewer bits, with a new graph."""
    tf = tensorflow().compat.v1
    config = tf.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.Session(config=config) as active:
        yield active


def placeholder_for(layer: Layer) -> Any:
    dtype = np.promote_types(cells_of(layer)[0].kernel.dtype, np.float32)
    shape = [None, None, in_features(layer)]
    return tensorflow().compat.v1.placeholder(dtype, shape, name="inputs")


def assign(active: Any, values: Mapping[str, np.ndarray]) -> None:
    """Feeds the arrays through the initialisers, so that the graph holds no copy of them."""
    for variable in tensorflow().compat.v1.global_variables():
        active.run(variable.initializer, {variable.initializer.inputs[1]: values[variable.op.name]})


def variable_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name).strip("_/-") or "variable"


def tensorflow() -> Any:
    return require("tensorflow", _PURPOSE)


def _fused_kernel(cell: Cell) -> np.ndarray:
    return reorder(np.concatenate([cell.kernel, cell.recurrent_kernel]), cell.kind, target="tf1")


def _refuse(feature: str) -> NoReturn:
    raise cannot_express("A TF1 checkpoint", feature, "Keras or a SavedModel")


@functools.cache
def _cudnn_compatible_gru(base: Any) -> Any:
    """The cell that left TensorFlow with `tf.contrib`."""
    tf = tensorflow()

    class CudnnCompatibleGRUCell(base):
        def __init__(self, width: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
            super().__init__(width, name="cudnn_compatible_gru_cell")
            self._shapes = tuple(shapes.items())

        def build(self, inputs_shape: Any) -> None:
            self._by_name = {name: self.add_weight(name, shape) for name, shape in self._shapes}
            self.built = True

        def call(self, inputs: Any, h: Any) -> tuple[Any, Any]:
            def affine(x: Any, scope: str) -> Any:
                product = tf.matmul(x, self._by_name[f"{scope}/kernel"])
                return tf.nn.bias_add(product, self._by_name[f"{scope}/bias"])

            r, z = tf.split(tf.sigmoid(affine(tf.concat([inputs, h], 1), "gates")), 2, axis=1)
            n = affine(inputs, "candidate/input_projection")
            n = tf.tanh(n + r * affine(h, "candidate/hidden_projection"))
            new = (1 - z) * n + z * h
            return new, new

    return CudnnCompatibleGRUCell
