"""Describes a user's own model from the calls that tracing finds in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from interop._description import Layer
from interop._errors import UnsupportedError, in_brief
from interop._graph import Node, Operation, Ref
from interop._parts import is_time_major, sequence_count, swap_states
from interop._ports import Port, structs
from interop._probes import draw, length_mask
from interop._source import Description
from interop.describe import _glue as glue
from interop.describe import _recipes as recipes
from interop.describe._layers import FLAX_LAYERS, LAYERS, describe_layer
from interop.describe._operations import operation_of
from interop.describe._recorder import Recorder
from interop.describe._tracing import Call, Trace, Tracer

_SIZES = (3, 7), (4, 5)
_LONG = 3, 100_003  # Only traced. A model that cuts long inputs short shows it at this size.
_SAMPLES = (0, 1.0), (1, 300.0), (0, 0.02)  # The size and the magnitude of each.
_INERT_SETTINGS = {"return_carry", "engine", "unroll", "remat", "use_running_average"}
_LAYER_ARGUMENTS = {"inputs", "seq_lengths", "mask", "initial_carry"}


def describe_model(model: Any, call: Callable[..., Any], ports: Sequence[Port]) -> Description:
    """`call(model, *inputs)` runs it. Raises `UnsupportedError` for what is not understood."""
    tracer = Tracer(model, call)
    try:
        *traces, long = (tracer(structs(ports, *size)) for size in (*_SIZES, _LONG))
    except Exception as error:  # The user's code may raise anything.
        raise UnsupportedError(
            f"{type(model).__name__} cannot be traced for every batch size and length "
            f"({in_brief(error)})."
        ) from error
    if any(trace.outline() != long.outline() for trace in traces):
        raise UnsupportedError(f"What {type(model).__name__} does depends on the inputs' shape.")
    return _Translation(traces, ports).describe(type(model).__name__)


class _Translation:
    def __init__(self, traces: list[Trace], ports: Sequence[Port]) -> None:
        self._trace, self._ports = traces[0], ports
        rng = np.random.default_rng(0)
        samples = [_sample(traces[at], ports, _SIZES[at], scale, rng) for at, scale in _SAMPLES]
        arguments, results = (zip(*side, strict=True) for side in zip(*samples, strict=True))
        self._terms = [glue.source(index, list(values)) for index, values in enumerate(arguments)]
        self._results = list(map(list, results))
        self._sources = self._trace.sources()
        self._valid = self._valid_steps()
        self._op = Recorder(ports)
        self._refs = [Ref(position) for position in range(len(ports))]
        self._layers: dict[str, Layer] = {}
        self._operations: dict[tuple[str, str], Operation] = {}

    def describe(self, name: str) -> Description:
        for call in self._trace.calls:
            is_layer = type(call.layer) in LAYERS
            extra = call.arguments.keys() - (_LAYER_ARGUMENTS if is_layer else {"inputs"})
            own = {key: getattr(call.layer, key, None) for key in call.settings}
            extra |= {k for k, v in call.settings.items() if v != own[k]} - _INERT_SETTINGS
            if extra or len(call.arguments.get("inputs", ())) != 1:
                argument = min(extra, default="inputs")
                raise UnsupportedError(
                    f"Only JAX has the `{argument}` that {call.name!r} is given."
                )
            self._refs += self._add_layer(call) if is_layer else self._add_operation(call)
        outputs = [self._explain(index, "its outputs") for index in self._trace.outputs]
        graph = self._op.graph(name, outputs)
        tensors = {
            f"{operation.name}/{weight}": array
            for operation in self._operations.values()
            for weight, array in operation.weights.items()
        }
        return Description(format="Flax module", layers=self._layers, graph=graph, tensors=tensors)

    def _add_operation(self, call: Call) -> list[Ref]:
        if (key := (call.name, call.method)) not in self._operations:
            self._operations[key] = operation_of(call)
        return [self._op.add(Node(self._operations[key], (*self._argument(call, "inputs"),)))]

    def _add_layer(self, call: Call) -> list[Ref]:
        if call.name not in self._layers:
            self._layers[call.name] = describe_layer(call.layer)
        layer, op = self._layers[call.name], self._op
        if is_time_major(layer):
            raise UnsupportedError(f"{call.name!r} sets time_major inside a model.")
        (inputs,), masks = self._argument(call, "inputs"), self._argument(call, "mask")
        for lengths in self._argument(call, "seq_lengths"):
            masks.append(recipes.within_lengths(op, recipes.first_feature(op, inputs), lengths))
        mask = op("logical_and", *masks) if len(masks) > 1 else next(iter(masks), None)
        carry = call.arguments.get("initial_carry", ())
        is_zero = not any(self._sources[i] or np.any(self._results[i][0]) for i in carry)
        states = () if is_zero else swap_states(layer, self._argument(call, "initial_carry"))
        count = sequence_count(layer)
        return_state = len(call.results) > count
        refs = op.run_layer(
            call.name, layer, inputs, mask, states=tuple(states), return_state=return_state
        )
        return swap_states(layer, refs[count:]) + refs[:count]

    def _argument(self, call: Call, name: str) -> list[Ref]:
        what = f"the {name} of {call.name!r}"
        return [self._explain(index, what) for index in call.arguments.get(name, ())]

    def _explain(self, result: int, what: str) -> Ref:
        sources = [self._terms[index] for index in sorted(self._sources[result])]
        term = glue.explain(self._results[result], sources, self._valid)
        if term is None:
            raise UnsupportedError(
                f"The model computes {what} in a way that no layers were found for. Between "
                "Flax's Embed, Linear, Conv and norms and jaxrnn's layers (jaxrnn.RNN, rather "
                "than dynamic_rnn), it may use activations, sums, concatenation, the last step "
                "and pooling."
            )
        return term.make(self._op, self._refs.__getitem__)

    def _valid_steps(self) -> glue.Term | None:
        """The mask that the model's inputs imply."""
        by_role = {port.role: term for port, term in zip(self._ports, self._terms, strict=False)}
        steps = self._terms[0]
        if len(steps.shape) == 3:
            steps = glue.applied(recipes.first_feature, steps)
        if "lengths" in by_role and len(steps.shape) == 2:
            valid = glue.applied(recipes.within_lengths, steps, by_role["lengths"])
            return replace(valid, sources=by_role["lengths"].sources)
        if "mask" in by_role or self._ports[0].bound is None:
            return by_role.get("mask")
        return glue.applied(lambda op, ids: op("not_equal", ids, 0), steps)


def _sample(
    trace: Trace,
    ports: Sequence[Port],
    size: tuple[int, int],
    scale: float,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Arguments and results of the glue. Ids reach from the special tokens to past the end."""
    wide = [replace(p, bound=p.bound and (2 * p.bound if scale > 1 else 8)) for p in ports]
    arguments = draw(wide, rng, *size)
    arguments += [rng.standard_normal(a.shape) for a in trace.glue.in_avals[len(ports) :]]
    arguments = [
        (array * scale if array.dtype.kind == "f" else array).astype(wanted.dtype)
        for array, wanted in zip(arguments, trace.glue.in_avals, strict=True)
    ]
    results = trace.run(arguments)
    for call in trace.calls:  # The model may rely on zeros at skipped steps.
        if type(call.layer) in LAYERS and type(call.layer) not in FLAX_LAYERS:
            for sequence in (arguments[i] for i in call.results if arguments[i].ndim == 3):
                for index in call.arguments.get("seq_lengths", ()):
                    sequence[~length_mask(results[index], sequence.shape[1])] = 0
                for index in call.arguments.get("mask", ()):
                    sequence[results[index] == 0] = 0
    return arguments, trace.run(arguments)
