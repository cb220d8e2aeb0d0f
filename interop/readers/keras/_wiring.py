"""Reads which layer of a model is called on which tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, cast

from interop._errors import InteropError, UnsupportedError
from interop._graph import Graph, Input, Node, Operation, Ref
from interop.readers._reachable import reachable
from interop.readers.keras._functions import function_call
from interop.readers.keras._plan import Plan, unrunnable
from interop.readers.keras._writer import Writer

_Key = tuple[str, int]  # A layer, and the number of one of its calls.


class _Tensor(NamedTuple):
    """As Keras names a tensor: output `output` of call `call` of a layer."""

    layer: str
    call: int
    output: int


class _Call(NamedTuple):
    plan: Plan
    arguments: list[Any]
    keywords: dict[str, Any]


def wire(model: Plan, config: Mapping[str, Any], writer: Writer) -> Graph:
    """The graph of `model`, with the plans of its members in place of operations."""
    calls: dict[_Key, _Call] = {}
    declared: dict[str, Input] = {}
    for entry, plan in zip(config["layers"], model.members, strict=True):
        key = entry.get("key", plan.name)
        if plan.kind == "input":
            declared[key] = _input(plan.name, entry["config"])
        for index, node in enumerate(entry["inbound_nodes"]):
            calls[key, index] = _Call(plan, *_arguments(node))
    inputs, input_structure = _flatten(_tensors(config["input_layers"]))
    outputs, output_structure = _flatten(_tensors(config["output_layers"]))
    used = [tensor for call in calls.values() for tensor in _leaves(call[1:])]
    if writer.dialect == "keras3":  # It numbers calls in another way where it lists the outputs.
        offset_inside = _counted_from_one(used, calls)
        offset_outputs = {
            key
            for (key, _), call in calls.items()
            if call.plan.class_name != "Sequential" and call.plan.wiring is not None
        }
    else:
        offset_inside = offset_outputs = _counted_from_one(used + outputs, calls)

    def call_of(tensor: _Tensor, offset: set[str] = offset_inside) -> _Key:
        return tensor.layer, max(tensor.call - (tensor.layer in offset), 0)

    sources = {(tensor.layer, 0): position for position, tensor in enumerate(inputs)}
    needs = {key: [call_of(tensor) for tensor in _leaves(call[1:])] for key, call in calls.items()}
    try:
        order = [key for key in TopologicalSorter(needs).static_order() if key not in sources]
    except CycleError as error:
        raise InteropError(f"The layers of {model.name!r} form a cycle. Save it again.") from error
    sinks = [key for key in order if calls[key].plan.class_name in ("AddLoss", "AddMetric")]
    results = [call_of(tensor, offset_outputs) for tensor in outputs]
    for_training, for_results = (
        reachable(ends, lambda key: needs.get(key, ())) for ends in (sinks, results)
    )
    training_only = for_training - for_results
    order = [key for key in order if key not in training_only]
    sources |= {key: len(inputs) + position for position, key in enumerate(order)}

    def resolve(value: Any) -> Any:
        if isinstance(value, _Tensor):
            return Ref(sources[call_of(value)], value.output)
        if isinstance(value, Mapping):
            return {key: resolve(item) for key, item in value.items()}
        return [resolve(item) for item in value] if isinstance(value, list) else value

    return Graph(
        name=model.name,
        inputs=tuple(declared[tensor.layer] for tensor in inputs),
        nodes=tuple(
            _node(calls[key].plan, *map(resolve, calls[key][1:]), writer=writer) for key in order
        ),
        outputs=tuple(Ref(sources[call_of(t, offset_outputs)], t.output) for t in outputs),
        input_structure=input_structure,
        output_structure=output_structure,
        dialect=writer.dialect,
    )


def _counted_from_one(tensors: Iterable[_Tensor], calls: Mapping[_Key, _Call]) -> set[str]:
    """The nested models whose first call is numbered 1, since building them counts as call 0.

    Releases differ on which models do that, so it is read from the numbers themselves: every call
    is used by something, the last one too.
    """
    models = {key for (key, _), call in calls.items() if call.plan.wiring is not None}
    return {t.layer for t in tensors if t.layer in models and (t.layer, t.call) not in calls}


def _input(name: str, config: Mapping[str, Any]) -> Input:
    shape = config.get("batch_shape", config.get("batch_input_shape"))
    dtype = str(config.get("input_dtype") or config.get("dtype") or "float32")
    return Input(name, None if shape is None else tuple(shape), dtype.replace("mixed_", ""))


def _arguments(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments of one serialised call."""
    if isinstance(node, Mapping) and "args" in node:
        return _tensors(node["args"]), _tensors(node.get("kwargs", {}))
    keywords: dict[str, Any] = {}

    def strip(value: Any) -> Any:
        """Keras 2 repeats the keywords after each tensor of the first argument."""
        if isinstance(value, Mapping):
            return {key: strip(item) for key, item in value.items()}
        if not isinstance(value[0], str):
            return [strip(item) for item in value]
        keywords.update(_tensors(value[3]) if len(value) > 3 and value[3] else {})
        return value[2] if value[0] == "_CONSTANT_VALUE" else _Tensor(*value[:3])

    return [strip(node)], keywords


def _tensors(value: Any) -> Any:
    """`value` with each of Keras's ways to name a tensor turned into a `_Tensor`."""
    if isinstance(value, Mapping):
        if value.get("class_name") == "__keras_tensor__":
            return _Tensor(*value["config"]["keras_history"])
        return {key: _tensors(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if [type(item) for item in value] == [str, int, int]:
        return _Tensor(*value)
    return [_tensors(item) for item in value]


def _leaves(value: Any) -> Iterator[Any]:
    """The tensors in `value`, in Keras's order."""
    if isinstance(value, _Tensor | Ref):
        yield value
    elif isinstance(value, Mapping):
        yield from _leaves([value[key] for key in sorted(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)


def _flatten(structure: Any) -> tuple[list[_Tensor], Any]:
    """The tensors, and `structure` with their positions in their place."""
    found: list[_Tensor] = []

    def number(value: Any) -> Any:
        if isinstance(value, _Tensor):
            found.append(value)
            return len(found) - 1
        if isinstance(value, Mapping):
            return {key: number(value[key]) for key in sorted(value)}
        return [number(item) for item in value]

    numbered = number(structure)
    return found, 0 if numbered == [0] else numbered


def _node(plan: Plan, arguments: list[Any], keywords: dict[str, Any], *, writer: Writer) -> Node:
    every_input = tuple(_leaves([arguments, keywords]))
    try:
        if plan.kind == "function":
            fixed = dict(plan.options)
            plan = replace(plan)  # Its options depend on this call's constants.
            plan.options, inputs = function_call(
                fixed.pop("function"), arguments, fixed | keywords, writer.dialect
            )
            return Node(cast(Operation, plan), inputs)
        if plan.kind != "unrunnable":
            return _layer_node(plan, arguments, dict(keywords), writer)
    except UnsupportedError as reason:
        # The layer itself is sound, so its weights still load; only this call cannot run.
        members = [] if plan.kind == "function" else [plan]
        plan = unrunnable(plan.name, plan.class_name, str(reason))
        plan.members = members
    return Node(cast(Operation, plan), every_input)


def _layer_node(plan: Plan, arguments: list[Any], keywords: dict[str, Any], writer: Writer) -> Node:
    if not arguments:  # Keras 3 records a first argument that was passed by name as a keyword.
        arguments = [keywords.pop(key) for key in ("inputs", "sequences") if key in keywords]
    inputs = tuple(_leaves(arguments[:1]))
    state: tuple[Ref, ...] = ()
    if plan.kind == "recurrent":
        given = [keywords.pop("initial_state", None), *arguments[1:2]]
        if not _only_tensors(given):
            raise UnsupportedError("its initial state is a constant")
        inputs, state = inputs[:1], inputs[1:] or tuple(_leaves(given))
        arguments = arguments[:1] + arguments[2:]
    mask, training = keywords.pop("mask", None), keywords.pop("training", None)
    if not _only_tensors([arguments[:1], mask]) or len(arguments) > 1:
        raise UnsupportedError("it is called with constants or extra positional arguments")
    causal = plan.kind == "attention" and bool(keywords.pop("use_causal_mask", False))
    if unknown := [key for key, value in keywords.items() if value not in (None, False)]:
        raise UnsupportedError(f"it is called with {unknown[0]}=, which is not implemented")
    masks = [mask[key] for key in sorted(mask)] if isinstance(mask, Mapping) else mask
    masks = (masks if isinstance(masks, list) else [masks]) + [None] * len(inputs)
    return Node(
        cast(Operation, plan),
        inputs,
        initial_state=state,
        masks=tuple(masks[: len(inputs)]) if any(_leaves(mask)) else (),
        applies_mask=not (state and writer.dialect == "keras3"),
        forwards_masks=writer.forwards_given_masks,
        training=training if writer.pins_training and isinstance(training, bool) else None,
        causal=causal,
    )


def _only_tensors(value: Any) -> bool:
    if isinstance(value, list | Mapping):
        return all(map(_only_tensors, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, Ref)
