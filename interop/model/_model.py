"""A loaded file as one trainable module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx

import jaxrnn
from interop._errors import UnsupportedError
from interop._graph import Graph, Operation
from interop._source import Assumption, Description
from interop.model._blueprint import Blueprint, with_operations
from interop.model._build import Built, build_layer
from interop.model._by_name import ByName
from interop.model._describe import Described, describe_layer
from interop.model._inputs import input_values, nested
from interop.model._modules import build_module, fresh_module, weight_of
from interop.model._run import Run
from jaxrnn._context import as_key
from jaxrnn._types import Randomness


class Model(nnx.Module):
    """What `interop.load` gives: a file's recurrent layers, and the whole model if it records one.

    It starts in eval mode. After `.train()`, dropout needs `rngs=` and batch normalisation updates
    its statistics.

    Attributes:
        layers: Each recurrent layer by its name in the file, as an `RNN`, a `Bidirectional` or a
            `StackedRNN` that maps a sequence to a sequence. The whole model calls these objects.
        operations: The Flax module of each other layer that has weights, by name.
    """

    def __init__(
        self, description: Description | Mapping[str, Any], *, rngs: nnx.Rngs | None = None
    ) -> None:
        """From a description, or from `constructor_options` and `rngs` to draw new weights."""
        modules: dict[str, nnx.Module]
        if isinstance(description, Description):
            self.blueprint = Blueprint.of(description)
            built: Built = {}
            layers = {name: build_layer(one, built) for name, one in description.layers.items()}
            operations = description.graph.operations() if description.graph else []
            modules = {one.name: build_module(one) for one in operations if self._has_module(one)}
        elif rngs is not None:
            self.blueprint = Blueprint(description["config"], dict(description["tensors"]))
            layers, shapes = dict(description["layers"]), self.blueprint.shapes
            operations = list(filter(self._has_module, self._all_operations()))
            modules = {one.name: fresh_module(one, shapes[one.name], rngs) for one in operations}
        else:
            raise TypeError("Model takes a Description. To open a file, use interop.load.")
        self.deterministic = True
        self.layers = ByName(layers, self.refused)
        self.operations = ByName(modules)

    def constructor_options(self) -> dict[str, Any]:
        """What `jaxrnn.save` records. Lists of pairs keep the order of the names."""
        parts = {"layers": self.layers, "tensors": self.blueprint.tensors}
        pairs = {key: [list(pair) for pair in part.items()] for key, part in parts.items()}
        return {"description": {"config": self.blueprint.config, **pairs}}

    def __call__(
        self,
        *inputs: Any,
        mask: Any = None,
        initial_carry: Mapping[str, Any] | None = None,
        return_carry: bool = False,
        rngs: Randomness | None = None,
    ) -> Any:
        """The outputs as Keras gives them, or `(carry, outputs)` with `return_carry`.

        Args:
            inputs: One array for each input, or one list or dict of them as for Keras.
            mask: A mask for each input, given in the same way, as for Keras.
            initial_carry: Carries by the names of their layers; the others start as in Keras.
            return_carry: Also return the final carries by name: of the stateful layers or, in a
                model that has none, of all the recurrent layers. Nothing is kept between calls.
            rngs: A key or `nnx.Rngs`, for dropout while training.
        """
        graph, carries = self._runnable_graph(), {} if initial_carry is None else initial_carry
        if not isinstance(carries, Mapping) or not set(carries) <= set(self.layers):
            raise ValueError(
                f"initial_carry must be a dict with keys from {list(self.layers)}. "
                "Pass the carry that the model gave with return_carry=True."
            )
        modules = {**self.layers, **self.operations}
        run = Run(modules, carries, training=not self.deterministic, key=as_key(rngs))
        values = run.graph(graph, input_values(graph, inputs, mask), None)
        outputs = nested(graph.output_structure, [value.array for value in values])
        if not return_carry:
            return outputs
        return {name: run.carries[name] for name in self.stateful or run.carries}, outputs

    def set_view(self, deterministic: bool | None = None) -> None:
        """Serves `nnx.view`.

        Args:
            deterministic: If True, turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        """Every tensor of the file that is not in `layers`, with its current value."""
        current = {
            f"{name}/{weight}": weight_of(module, weight)
            for name, module in self.operations.items()
            for weight in self.blueprint.shapes[name]
        }
        current |= self.blueprint.tensors
        return {name: current[name] for name in self.blueprint.config["tensor_names"]}

    @property
    def assumptions(self) -> list[Assumption]:
        """The values that the file does not record, from the user or the writer's defaults."""
        return list(self.blueprint.assumptions)

    @property
    def format(self) -> str:
        return self.blueprint.config["format"]

    @property
    def skipped(self) -> list[str]:
        """The names of the tensors that only training needs, which were not read."""
        return list(self.blueprint.config["skipped"])

    @property
    def refused(self) -> dict[str, str]:
        """Why each recurrent layer that is not in `layers` was left out."""
        return dict(self.blueprint.config["refused"])

    @property
    def notes(self) -> list[str]:
        return list(self.blueprint.config["notes"])

    @property
    def stateful(self) -> list[str]:
        """The layers that Keras runs on from the state in which the last batch left them."""
        return [one.name for one in self._all_operations() if one.options.get("stateful")]

    @property
    def frozen(self) -> list[str]:
        """The layers that have `trainable=False`. `trainable_params` leaves their weights out."""
        weighted = {*self.layers, *self.operations}
        return [o.name for o in self._all_operations() if o.name in weighted and not o.trainable]

    @property
    def trainable_params(self) -> nnx.filterlib.Filter:
        """A filter for `wrt=` and `nnx.DiffState`: each `nnx.Param` outside the `frozen` layers."""
        modules = {**self.layers, **self.operations}
        # By identity: a shared cell has one path, and a layer may have the name of an attribute.
        frozen = nnx.state([modules[name] for name in self.frozen], nnx.Param)
        fixed = {id(weight) for _, weight in nnx.to_flat_state(frozen)}
        weights = nnx.to_flat_state(nnx.state(self, nnx.Param))
        paths = [path for path, weight in weights if id(weight) in fixed]
        return nnx.All(nnx.Param, nnx.Not(nnx.filterlib.PathIn(*paths)))

    def describe(self) -> Description:
        """The model as plain data, with its current weights."""
        seen: Described = {}
        layers = {name: describe_layer(layer, seen) for name, layer in self.layers.items()}
        tensors, graph = self.tensors, self.blueprint.graph

        def fill(operation: Operation) -> Operation:
            name = operation.name
            weights = {one: tensors[f"{name}/{one}"] for one in self.blueprint.shapes[name]}
            layer = layers[name] if operation.kind == "recurrent" else None
            return replace(operation, weights=weights, layer=layer)

        return Description(
            format=self.format,
            layers=layers,
            graph=None if graph is None else with_operations(graph, fill),
            tensors=tensors,
            skipped=self.skipped,
            refused=self.refused,
            notes=self.notes,
            assumptions=self.assumptions,
        )

    def _has_module(self, operation: Operation) -> bool:
        return bool(self.blueprint.shapes[operation.name]) and operation.kind != "unrunnable"

    def _all_operations(self) -> list[Operation]:
        return [] if self.blueprint.graph is None else self.blueprint.graph.operations()

    def _runnable_graph(self) -> Graph:
        graph = self.blueprint.graph
        remedy = f"Call its layers, .layers[name] for {list(self.layers)}, and use .tensors."
        if graph is None:
            cause = " ".join([f"This {self.format} does not record a whole model.", *self.notes])
            raise UnsupportedError(f"{cause} {remedy}")
        if unrunnable := graph.unrunnable():
            causes = "; ".join(
                f"{one.name!r} ({one.options['class_name']!r}): {one.options['reason']}"
                for one in unrunnable
            )
            raise UnsupportedError(f"The whole model cannot run because of {causes}. {remedy}")
        return graph


jaxrnn.register(Model, name="interop.Model")
