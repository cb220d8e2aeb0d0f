"""What an export starts from: a module's inputs, its description, and a way to run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from interop._description import Layer
from interop._errors import InteropError, UnsupportedError
from interop._graph import Graph, Ref
from interop._parts import is_time_major, swap_states
from interop._ports import LENGTHS, STEPS, Port, enough_steps, graph_ports, layer_port
from interop._source import Description
from interop.describe import _recipes as recipes
from interop.describe._inference import inference_copy, uses_16_bits
from interop.describe._layers import FLAX_LAYERS, as_layer, describe_layer
from interop.describe._models import describe_model
from interop.describe._recorder import Recorder
from interop.describe._signature import find_inputs, first_port
from interop.model import Model


@dataclass(kw_only=True)
class Subject:
    """A module in inference.

    Attributes:
        call: Of the module and one array for each port; gives the outputs as a list.
        description: None if the module is code that no description expresses.
        obstacle: Why there is no description, or why it has no graph that can run.
        only_layer: The layer whose outputs are all that the module gives, if there is one.
        lengths_as_mask: The last port, the lengths, is no input of the graph. It stands for
            Keras's `mask=` on each of the others.
    """

    module: Any
    ports: list[Port]
    call: Callable[..., list[Any]]
    description: Description | None
    obstacle: str | None = None
    only_layer: Layer | None = None
    lengths_as_mask: bool = False
    steps: int = STEPS
    notes: list[str] = field(default_factory=list)

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        with jax.default_matmul_precision("highest"):
            return [np.asarray(output) for output in self.pure(nnx.state(self.module), *inputs)]

    @cached_property
    def pure(self) -> Callable[..., list[Any]]:
        """`call` as a compiled function of the module's state and the inputs."""
        structure = nnx.graphdef(self.module)
        return jax.jit(lambda state, *inputs: self.call(nnx.merge(structure, state), *inputs))

    @property
    def pads_arbitrarily(self) -> bool:
        """Flax's layers leave arbitrary values past a row's length, where jaxrnn's leave zeros."""
        return any(type(part) in FLAX_LAYERS for _, part in nnx.iter_modules(self.module))

    def has_option(self, option: str) -> bool:
        """Whether any operation sets `option`."""
        graph = self.description and self.description.graph
        return any(one.options.get(option) for one in graph.operations()) if graph else False

    def described(self) -> Description:
        if self.description is None:
            raise UnsupportedError(f"{self.obstacle} A SavedModel can hold any module.")
        return self.description

    def graph(self) -> Graph:
        graph = self.described().graph
        if graph is None or self.obstacle:
            raise UnsupportedError(str(self.obstacle))
        return graph


def subject_of(
    module: Any, example: Any = None, lengths: bool | None = None, *, optional_lengths: bool = False
) -> Subject:
    """`optional_lengths`: whether `lengths=None` feeds a model's lengths that have a default."""
    copy = inference_copy(module)
    if isinstance(copy, Model):
        subject = _of_loaded_model(copy, lengths)
    elif (layer := as_layer(copy)) is not None:
        subject = _of_layer(layer, example, lengths)
    else:
        subject = _of_own_model(copy, example, optional_lengths if lengths is None else lengths)
    if lengths and LENGTHS not in subject.ports:
        raise InteropError(
            f"lengths=True, but this {type(module).__name__} takes no lengths. Leave it out."
        )
    if uses_16_bits(module):
        subject.notes.append("The module uses 16-bit floats; the export computes in float32.")
    if subject.pads_arbitrarily and LENGTHS in subject.ports:
        subject.notes.append("Outputs past a row's length, arbitrary in Flax, were not compared.")
    return subject


def _of_own_model(model: Any, example: Any, lengths: bool) -> Subject:
    ports, call = find_inputs(model, example, lengths)
    subject = Subject(module=model, ports=ports, call=_as_list(call), description=None)
    try:
        subject.description = describe_model(model, call, ports)
        subject.steps = enough_steps(subject.graph())
    except UnsupportedError as reason:
        subject.obstacle = str(reason)
    return subject


def _of_loaded_model(model: Model, lengths: bool | None) -> Subject:
    description = model.describe()
    graph = description.graph
    obstacle = None if graph is None else graph.why_it_cannot_run()
    if graph is not None and obstacle is None:
        return Subject(
            module=model,
            ports=graph_ports(graph),
            call=_as_list(lambda module, *inputs: module(*inputs)),
            description=description,
            steps=enough_steps(graph),
        )
    subject = _side_by_side(model, lambda module: module.layers, description, lengths)
    if obstacle:
        subject.obstacle = (
            f"The whole model cannot be exported because of {obstacle}. Export one of its layers, "
            f"{list(model.layers)}, with model.layers[name] or --layer. A .safetensors file keeps "
            "every tensor."
        )
    return subject


def _of_layer(layer: Any, example: Any, lengths: bool | None) -> Subject:
    try:
        description = Description(format="jaxrnn layer", layers={"rnn": describe_layer(layer)})
    except UnsupportedError as reason:
        rest = [] if lengths is False else [LENGTHS]

        def call(module: Any, inputs: Any, lengths: Any = None) -> list[Any]:
            return jax.tree.leaves(module(inputs, seq_lengths=lengths, return_carry=False))

        ports = [first_port(layer, "inputs", example, call, rest), *rest]
        return Subject(module=layer, ports=ports, call=call, description=None, obstacle=str(reason))
    return _side_by_side(layer, lambda module: {"rnn": module}, description, lengths)


def _side_by_side(
    module: Any, layers_of: Callable[[Any], Any], description: Description, lengths: bool | None
) -> Subject:
    """Layers that nothing connects: each has its own input, and all share the lengths."""
    layers = description.layers
    ports = [
        layer_port("inputs" if len(layers) == 1 else f"{name}_inputs", layer)
        for name, layer in layers.items()
    ]
    op = Recorder([*ports, LENGTHS] if lengths else ports)
    outputs: list[Ref] = []
    for position, (name, layer) in enumerate(layers.items()):
        mask = None
        if lengths:
            steps = recipes.first_feature(op, Ref(position))
            mask = recipes.within_lengths(op, steps, Ref(len(ports)), int(not is_time_major(layer)))
        with_states = layers_of(module)[name].return_carry
        outputs += op.run_layer(name, layer, Ref(position), mask, return_state=with_states)
    return Subject(
        module=module,
        ports=ports if lengths is False else [*ports, LENGTHS],
        call=partial(_run_each, layers_of, layers),
        description=replace(description, graph=op.graph("model", outputs)),
        only_layer=next(iter(layers.values())) if len(outputs) == 1 else None,
        lengths_as_mask=lengths is None,
    )


def _run_each(layers_of: Callable[[Any], Any], layers: Any, module: Any, *inputs: Any) -> list[Any]:
    lengths = inputs[-1] if len(inputs) > len(layers) else None
    results = []
    for (name, layer), sequences in zip(layers_of(module).items(), inputs, strict=False):
        carry, outputs = layer(sequences, seq_lengths=lengths, return_carry=True)
        results += jax.tree.leaves(outputs)
        results += swap_states(layers[name], jax.tree.leaves(carry)) if layer.return_carry else []
    return results


def _as_list(call: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda module, *inputs: jax.tree.leaves(call(module, *inputs))
