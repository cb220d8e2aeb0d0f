"""Plans each layer of a Keras architecture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from interop._errors import InteropError, UnsupportedError
from interop._graph import FUNCTIONS
from interop._limits import MAX_NESTING, check_entries
from interop.readers.keras._config import Options, dtype_policy, is_from_keras
from interop.readers.keras._functions import function_name, is_function
from interop.readers.keras._keras1 import upgrade, upgrade_merge
from interop.readers.keras._layers import LAYERS
from interop.readers.keras._plan import Plan, owned
from interop.readers.keras._recurrent import RECURRENT, plan_recurrent
from interop.readers.keras._sequential import as_functional
from interop.readers.keras._wiring import wire
from interop.readers.keras._writer import Writer

_MODELS = ("Sequential", "Functional", "Model")
_FUNCTION_LAYERS = ("TFOpLambda", "SlicingOpLambda")
# What Python raises on JSON that is well formed but is not what Keras writes.
MALFORMED = (AttributeError, IndexError, KeyError, TypeError)


def lists_layers(entry: Mapping[str, Any]) -> bool:
    """Whether `entry` is a model that records its layers, which a subclassed one does not."""
    config = entry.get("config")
    if entry.get("class_name") == "Sequential":
        return isinstance(config, list) or (isinstance(config, Mapping) and "layers" in config)
    return isinstance(config, Mapping) and "layers" in config and "input_layers" in config


def plan_layer(entry: Mapping[str, Any], writer: Writer, depth: int = 0) -> Plan:
    """The plan of a layer or model. What jaxrnn cannot run becomes an unrunnable plan."""
    if depth > MAX_NESTING:
        raise InteropError(f"The architecture nests more than {MAX_NESTING} levels, the limit.")
    class_name, config = str(entry["class_name"]), entry.get("config") or {}
    if lists_layers(entry):
        return _plan_model(entry, writer, depth)
    if class_name == "Merge":
        class_name, config = upgrade_merge(config)
    elif writer.dialect == "keras1":
        class_name, config = upgrade(class_name, config)
    plan = Plan(
        name=str(entry.get("name") or config.get("name") or class_name),
        class_name=class_name,
        kind="input",
        trainable=bool(config.get("trainable", True)),
        policy=dtype_policy(config),
    )
    try:
        if not is_from_keras(entry):
            raise UnsupportedError("it is a custom layer")
        if writer.dialect == "keras3" and _is_operation(entry):
            plan.kind, plan.options = "function", {"function": function_name(class_name), **config}
        elif class_name != "InputLayer":
            _translate(plan, Options(config, writer), depth)
    except UnsupportedError as reason:
        plan.refuse(str(reason))
    except MALFORMED as error:
        plan.refuse(f"its config is not as Keras writes it ({error!r})")
    return plan


def _is_operation(entry: Mapping[str, Any]) -> bool:
    """Whether it is one of `keras.ops`, some of which have the class name of a layer."""
    if entry.get("module"):
        return "ops" in entry["module"].split(".")
    config = entry.get("config") or {}
    if not is_function(entry["class_name"]) or "trainable" in config:
        return False
    # In earlier releases, an operation that has options records them in place of its name.
    _, options = FUNCTIONS[function_name(entry["class_name"])]
    return "name" in config or (bool(options) and set(options) <= set(config))


def _translate(plan: Plan, config: Options, depth: int) -> None:
    writer = config.writer
    if plan.class_name in _FUNCTION_LAYERS:
        plan.kind, plan.options = "function", {"function": function_name(config["function"])}
    elif plan.class_name in RECURRENT:
        plan_recurrent(plan, config)
    elif plan.class_name == "TimeDistributed":
        plan.members = [plan_layer(config["layer"], writer, depth + 1)]
        plan.kind, plan.keeps_mask = "time_distributed", writer.sequences_keep_mask
        plan.options = {"inner_mask": writer.dialect != "keras3"}
        if any(inner.options.get("stateful") for inner in plan.walk()):
            raise UnsupportedError("it holds a stateful layer")
        if not plan.trainable and writer.dialect != "keras3":  # Keras 3 asks each weight alone.
            for inner in plan.walk():
                inner.frozen = True
    elif plan.class_name in LAYERS:
        plan.kind, options, slots, plan.keeps_mask = LAYERS[plan.class_name](config)
        plan.options, plan.slots = dict(options), owned(slots, config.config)
    elif plan.class_name == "Lambda":
        raise UnsupportedError("it holds Python code, which is never run")
    else:
        raise UnsupportedError("it is a custom layer, or one that jaxrnn does not implement")
    config.finish()


def _plan_model(entry: Mapping[str, Any], writer: Writer, depth: int) -> Plan:
    config = entry["config"]
    if entry["class_name"] == "Sequential":
        config = as_functional(config)
    check_entries("The architecture", len(config["layers"]))
    plan = Plan(
        name=str(entry.get("name") or config.get("name") or "model"),
        class_name=str(entry["class_name"]),
        kind="model",
        trainable=bool(config.get("trainable", True)),
        members=[plan_layer(layer, writer, depth + 1) for layer in config["layers"]],
    )
    plan.wiring = wire(plan, config, writer)
    if plan.class_name not in _MODELS or not is_from_keras(entry):
        remedy = "; if it does not, pass values={'overrides_call': False}" * (depth == 0)
        plan.refuse(f"it is a subclass, which may override call(){remedy}")
    return plan
