"""Records which layers a user's model calls, and what it computes between those calls.

Each known layer is replaced by a stand-in whose result is an argument of the trace. What remains,
the glue, maps the model's inputs and those results to the layers' arguments and the outputs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from interop.describe._layers import LAYERS

KNOWN = (*LAYERS, nnx.Embed, nnx.Linear, nnx.LayerNorm, nnx.BatchNorm, nnx.Conv)
_ON_CALL: ContextVar[Callable[..., Any]] = ContextVar("on_call")


@dataclass(frozen=True)
class Call:
    """One call of a known layer.

    Attributes:
        method: "__call__", or an embedding's "attend".
        arguments: For each argument that holds arrays, their positions among the glue's results.
        settings: The other arguments.
        results: The positions of the call's results among the glue's arguments.
    """

    name: str
    layer: Any
    method: str
    arguments: dict[str, range]
    settings: dict[str, Any]
    results: range


@dataclass(frozen=True)
class Trace:
    calls: list[Call]
    outputs: range
    glue: ClosedJaxpr

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(result) for result in jax.jit(jaxpr_as_fun(self.glue))(*arguments)]

    def sources(self) -> list[set[int]]:
        """For each result of the glue, the arguments that it may depend on."""
        jaxpr = self.glue.jaxpr
        found: dict[Any, set[int]] = {var: {index} for index, var in enumerate(jaxpr.invars)}

        def of(var: Any) -> set[int]:
            return set() if isinstance(var, Literal) else found.get(var, set())

        for equation in jaxpr.eqns:
            used = set().union(*map(of, equation.invars))
            found.update(dict.fromkeys(equation.outvars, used))
        return [of(var) for var in jaxpr.outvars]

    def outline(self) -> list[Any]:
        """Equal for two traces if the model does the same at both sizes."""
        return [call.name for call in self.calls] + [e.primitive for e in self.glue.jaxpr.eqns]


class Tracer:
    """Traces `run(model, *inputs)` on a copy of `model`."""

    def __init__(self, model: Any, run: Callable[..., Any]) -> None:
        self._run, self._copy = run, nnx.clone(model)
        originals = dict(nnx.iter_modules(model))
        self._known: dict[int, tuple[str, Any]] = {}
        for path, module in nnx.iter_modules(self._copy):
            if type(module) in KNOWN:
                self._known[id(module)] = ".".join(map(str, path)), originals[path]
                object.__setattr__(module, "__class__", _stand_in(type(module)))

    def __call__(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> Trace:
        shapes: list[Any] = []

        def measure(name: str, layer: Any, method: str, arguments: dict[str, Any]) -> Any:
            keywords = dict(arguments)
            # A copy made inside the trace may update its own random streams.
            result = getattr(nnx.clone(layer), method)(keywords.pop("inputs"), **keywords)
            shapes.append(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), result))
            return result

        jax.eval_shape(lambda *arrays: self._intercepted(measure, arrays), *inputs)
        calls: list[Call] = []
        handed: list[Any] = []

        def hand_over(tree: Any) -> range:
            start = len(handed)
            handed.extend(jax.tree.leaves(tree))
            return range(start, len(handed))

        def glue(arrays: list[Any], results: list[Any]) -> list[Any]:
            def record(name: str, layer: Any, method: str, arguments: dict[str, Any]) -> Any:
                result = results[len(calls)]
                start = calls[-1].results.stop if calls else len(arrays)
                data = {key: hand_over(v) for key, v in arguments.items() if _holds_arrays(v)}
                settings = {key: v for key, v in arguments.items() if key not in data}
                own = range(start, start + len(jax.tree.leaves(result)))
                calls.append(Call(name, layer, method, data, settings, own))
                return result

            hand_over(self._intercepted(record, arrays))
            return handed

        jaxpr = jax.make_jaxpr(glue)(list(inputs), shapes)
        used = sum(len(positions) for call in calls for positions in call.arguments.values())
        return Trace(calls, range(used, len(handed)), jaxpr)

    def _intercepted(self, handle: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        def on_call(stand_in: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
            name, layer = self._known[id(stand_in)]
            names = list(inspect.signature(getattr(layer, method)).parameters)
            keywords.update(zip(names, arguments, strict=False))
            first = keywords.pop(names[0])
            given = {k: v for k, v in keywords.items() if v is not None and k != "rngs"}
            return handle(name, layer, method, {"inputs": first, **given})

        token = _ON_CALL.set(on_call)
        try:
            return self._run(self._copy, *inputs)
        finally:
            _ON_CALL.reset(token)


def _holds_arrays(value: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))


@functools.cache
def _stand_in(cls: type) -> type:
    def reporting(method: str) -> Callable[..., Any]:
        return lambda self, *values, **named: _ON_CALL.get()(self, method, *values, **named)

    methods = {name: reporting(name) for name in ("__call__", "attend") if hasattr(cls, name)}
    return type(cls)(cls.__name__, (cls,), methods)
