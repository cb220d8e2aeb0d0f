"""Joins planned layers and their weights into a description."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from interop._errors import InteropError
from interop._graph import Graph, Operation
from interop._hints import Hints
from interop._names import unused_keras_name
from interop._source import Description
from interop.readers.keras._binding import misfit
from interop.readers.keras._plan import Plan
from interop.readers.keras._recurrent import RECURRENT, Made
from interop.readers.keras._writer import Writer

_BACKENDS = ("tensorflow", "theano", "cntk")


class Assembly:
    """Builds `description`. Tensors that no layer claims keep the names that they have."""

    def __init__(
        self, tensors: Mapping[str, np.ndarray], writer: Writer, hints: Hints, format: str
    ) -> None:
        self.description = Description(format=format, layers={})
        self.names: dict[str, str] = {}  # Of the tensors in the description, by their keys.
        self._tensors, self._writer, self._hints = tensors, writer, hints
        self._used: set[str] = set()
        self._taken: set[str] = set()
        self._titles: dict[Plan, str] = {}
        self._operations: dict[Plan, Operation] = {}
        self._first_users: dict[tuple[str, int], np.ndarray] = {}
        self._shared: dict[Any, Operation] = {}
        self._cells: Made = {}

    def finish(self, model: Plan) -> Description:
        self._reserve_names(model)
        description = self.description
        if model.kind == "model":
            description.graph = self._graph(model)
        else:
            for member in model.members:
                if member.kind not in ("input", "function"):
                    self.operation(member)
            reason = model.options["reason"]
            description.notes.append(f"The whole {model.class_name} cannot run: {reason}.")
        if policies := {plan.policy for plan in model.walk() if plan.policy.startswith("mixed")}:
            description.notes.append(
                f"Keras ran it under {min(policies)}; here it computes in its weights' precision."
            )
        for key, array in self._tensors.items():
            if key not in self._used:
                self._hand_back(key, key, array)
        return description

    def operation(self, plan: Plan) -> Operation:
        if plan not in self._operations:
            arrays = [self._array(plan, index) for index in range(len(plan.keys))]
            self._used.update(plan.keys)
            identity = (plan.name, repr(plan.options), *map(id, arrays)) if arrays else plan
            if identity not in self._shared:
                self._shared[identity] = self._new_operation(plan, arrays)
            self._operations[plan] = self._shared[identity]
        return self._operations[plan]

    def _reserve_names(self, model: Plan) -> None:
        """Outer layers keep their names; an inner one of the same name takes its model's first."""
        queue = deque(("", member) for member in model.members)
        while queue:
            outer, plan = queue.popleft()
            if plan.kind not in ("input", "function"):
                title = self._title(plan, outer)
                queue.extend((f"{title}/", member) for member in plan.members)

    def _title(self, plan: Plan, outer: str = "") -> str:
        if plan not in self._titles:
            title = plan.name if plan.name not in self._taken else outer + plan.name
            self._titles[plan] = title = unused_keras_name(title, self._taken)
            self._taken.add(title)
        return self._titles[plan]

    def _array(self, plan: Plan, index: int) -> np.ndarray:
        if plan.keys[index] not in self._tensors:
            raise misfit(f"the file has no tensor {plan.keys[index]}")
        array = self._tensors[plan.keys[index]]
        if not plan.slots:
            return array
        slot = plan.slots[index]
        if self._writer.dialect == "keras1" and array.ndim == 4 and not slot.fits(array.shape):
            array = array.transpose(2, 3, 1, 0)  # Its first releases put the filters first.
        if not slot.fits(array.shape):
            raise misfit(
                f"the {slot.name} of {plan.name!r} has shape {array.shape}, not {slot.shape}"
            )
        if array.dtype.kind in "biuOSU":
            raise misfit(f"the {slot.name} of {plan.name!r} holds {array.dtype}, not floats")
        # An .h5 file repeats the weights of a layer in each nested model that shares it.
        first = self._first_users.setdefault(plan.identity(index), array)
        return first if first is array or np.array_equal(first, array) else array

    def _graph(self, model: Plan) -> Graph:
        assert model.wiring is not None
        nodes = tuple(
            replace(node, operation=self.operation(cast(Plan, node.operation)))
            for node in model.wiring.nodes
        )
        for member in model.members:  # One that only feeds a loss has no node, but has weights.
            if any(plan.keys for plan in member.walk()):
                self.operation(member)
        return replace(model.wiring, nodes=nodes)

    def _new_operation(self, plan: Plan, arrays: list[np.ndarray]) -> Operation:
        title, layer, weights = self._title(plan), None, {}
        inner: Graph | Operation | None = None
        if plan.wiring is not None:
            inner = self._graph(plan)
        elif plan.members:
            inner = self.operation(plan.members[0])
        if plan.kind == "recurrent":
            assert plan.make_layer is not None
            try:
                layer = plan.make_layer(iter(arrays), self._cells)
            except InteropError as error:
                raise misfit(f"in {plan.name!r}, {error}") from error
            self.description.layers[title] = layer
            if plan.options.get("flips_input"):
                self.description.notes.append(
                    f"{title!r} wraps a layer with go_backwards=True. The whole model reverses its "
                    "input in time; if you call the layer alone, give it inputs[:, ::-1]."
                )
        else:
            names = [slot.name for slot in plan.slots] or _short_names(plan.keys)
            weights = dict(zip(names, arrays, strict=True))
            if plan.kind == "conv":
                weights["kernel"] = self._conv_kernel(title, weights["kernel"])
            for key, (name, array) in zip(plan.keys, weights.items(), strict=True):
                self._hand_back(key, f"{title}/{name}", array)
            if plan.class_name in RECURRENT and not plan.members:
                self.description.refused[title] = plan.options["reason"]
        return Operation(
            name=title,
            kind=plan.kind,
            options=plan.options,
            weights=weights,
            layer=layer,
            inner=inner,
            keeps_mask=plan.keeps_mask,
            trainable=plan.trainable and not plan.frozen,
        )

    def _hand_back(self, key: str, name: str, array: np.ndarray) -> None:
        self.names[key] = name = unused_keras_name(name, self.description.tensors)
        self.description.tensors[name] = array

    def _conv_kernel(self, title: str, kernel: np.ndarray) -> np.ndarray:
        if self._writer.dialect == "keras1":
            kernel = kernel[:, 0]
        backend = self._writer.backend
        if backend is None and not self._writer.in_tensorflow:
            backend = self._hints.choice(title, "backend", "tensorflow", _BACKENDS)
        # Theano convolves where the others correlate.
        window = tuple(range(kernel.ndim - 2))
        return np.flip(kernel, window).copy() if backend == "theano" else kernel


def _short_names(keys: list[str]) -> list[str]:
    """The keys of one layer's weights, without the scopes that they have in common."""
    paths = [re.sub(r"(:\d+|/\.ATTRIBUTES/VARIABLE_VALUE)$", "", key).split("/") for key in keys]
    while paths and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    names: dict[str, None] = {}
    for path in paths:
        names[unused_keras_name("/".join(path), names)] = None
    return list(names)
