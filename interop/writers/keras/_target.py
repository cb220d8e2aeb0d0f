"""What differs between Keras 3 and Keras 2 as targets."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, NoReturn

import numpy as np

from interop._errors import cannot_express
from interop._extras import require, require_keras
from interop._graph import python_index
from interop._names import plain_name, unused_name

# clip(slope * x + 0.5, 0, 1) is the other generation's function of a scaled x.
_SLOPES = {"hard_sigmoid_keras2": 0.2, "hard_sigmoid_keras3": 1 / 6}
_TENSORFLOW_FUNCTIONS = {
    **{name: f"reduce_{name}" for name in ("sum", "mean", "max", "min", "any", "all")},
    **{"absolute": "abs", "power": "pow", "concatenate": "concat", "log": "math.log"},
    **{"relu": "nn.relu", "softmax": "nn.softmax"},
}
_TENSORFLOW_KEYWORDS = {"axes": "perm", "newshape": "shape"}


class Keras:
    """One generation of Keras, while one model is built in it."""

    def __init__(self, generation: int, dtype: str = "float32") -> None:
        self.generation, self.dtype = generation, dtype
        self.package = require_keras(generation, f"Running Keras {generation}")
        self._names: set[str] = set()
        self._weights: list[tuple[Callable[[], Any], list[np.ndarray]]] = []

    def refuse(self, feature: str, able: str = "a SavedModel") -> NoReturn:
        raise cannot_express(f"Keras {self.generation}", feature, able)

    def name(self, wanted: str) -> str:
        """An unused plain name."""
        name = unused_name(plain_name(wanted), self._names, numbers=count(len(self._names)))
        self._names.add(name)
        return name

    def layer(self, class_name: str, *arguments: Any, name: str = "", **options: Any) -> Any:
        cls = getattr(self.package.layers, class_name)
        name = self.name(name or class_name.lower())
        return cls(*arguments, name=name, dtype=self.dtype, **options)

    def assign(self, layer: Callable[[], Any], weights: list[np.ndarray]) -> None:
        """Sets weights in `finish`, when the layer has been built."""
        self._weights.append((layer, weights))

    def finish(self) -> None:
        for layer, weights in self._weights:
            layer().set_weights(weights)

    def activation(self, activation: str) -> tuple[str, float]:
        """Keras's name for a function, and the factor by which its argument must be scaled."""
        if activation == "hard_tanh" and self.generation == 2:
            self.refuse("the activation hard_tanh", "Keras 3 or a SavedModel")
        if activation in _SLOPES:
            own = _SLOPES[f"hard_sigmoid_keras{self.generation}"]
            return "hard_sigmoid", _SLOPES[activation] / own
        return "swish" if activation == "silu" and self.generation == 2 else activation, 1.0

    def op(self, function: str, *operands: Any, **keywords: Any) -> Any:
        """Applies a function of `keras.ops`. Its result carries no mask."""
        if function == "get_item":
            return operands[0][python_index(keywords["key"])]
        if function == "where_rows":
            condition, x, y = operands
            for _ in x.shape[len(condition.shape) :]:
                condition = self.op("expand_dims", condition, axis=-1)
            return self.op("where", condition, x, y)
        if function == "typed_mean":
            mean, dtype = self.op("mean", *operands, **keywords), operands[0].dtype
            return mean if mean.dtype == dtype else self.op("cast", mean, dtype=dtype)
        if function in ("concatenate", "stack"):
            operands = (list(operands),)
        if self.generation == 3:
            if function == "gather":
                return self._gather(*operands, **keywords)
            result = getattr(self.package.ops, function)(*operands, **keywords)
            # Keras would call it "add" or "add_1", as it may have called a layer of the source.
            result._keras_history.operation.name = self.name(f"op_{function}")
            return result
        found = require("tensorflow", "Exporting to Keras 2")
        if function == "take_along_axis":
            return self._take_along_time(found, *operands, **keywords)
        for part in _TENSORFLOW_FUNCTIONS.get(function, function).split("."):
            found = getattr(found, part)
        if function == "concatenate":
            keywords.setdefault("axis", 0)
        return found(*operands, **{_TENSORFLOW_KEYWORDS.get(k, k): v for k, v in keywords.items()})

    def _gather(self, x: Any, indices: Any, axis: int | None = None, batch_dims: int = 0) -> Any:
        axis = batch_dims if axis is None else axis
        if not batch_dims:
            return self.op("take", x, indices, axis=axis)
        if (batch_dims, axis, len(indices.shape)) != (1, 1, 2):
            self.refuse("this use of tf.gather", "Keras 2 or a SavedModel")
        for _ in x.shape[2:]:
            indices = self.op("expand_dims", indices, axis=-1)
        return self.op("take_along_axis", x, indices, axis=1)

    def _take_along_time(self, tf: Any, x: Any, indices: Any, axis: int) -> Any:
        if axis != 1 or any(size != 1 for size in indices.shape[2:]):
            self.refuse("this use of take_along_axis", "Keras 3")
        for _ in indices.shape[2:]:
            indices = indices[..., 0]
        return tf.gather(x, indices, axis=1, batch_dims=1)
