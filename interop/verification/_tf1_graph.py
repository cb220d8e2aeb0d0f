"""Runs a recurrent layer's part of a file's own graph in TensorFlow.

The readers say only where the layer begins and ends. What happens between, and so the gate order,
the forget bias, the activations and the directions, comes from the file's operations.
"""

from __future__ import annotations

from collections.abc import Sequence as Leaves
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from interop._errors import UnsupportedError, in_brief
from interop._extras import require
from interop._hints import Hints
from interop.readers.tensorflow._dataflow import Tensor
from interop.readers.tensorflow._layers import GraphLayers
from interop.readers.tensorflow._read import read_with_graph
from interop.readers.tensorflow._towers import Sequence
from interop.verification._tf1_ports import Ports, ports_of
from interop.verification._tf1_subgraph import CannotRunError, Subgraph, dropout_controls

TIME_LIMIT_SECONDS = 120  # For one run; a file's loop need not end.


class GraphRun(NamedTuple):
    """The leaves of the final carry, and batch-major outputs; None where the graph lacks one."""

    carry: list[np.ndarray] | None
    outputs: np.ndarray | None


def graph_runners(path: Path, hints: Hints) -> dict[str, GraphRunner]:
    """A runner for each layer that was read from the file's graph, by the layer's name."""
    reading = read_with_graph(path, hints)
    graph = reading.graph
    if graph is None:
        return {}
    levels = graph.levels.items()
    return {name: GraphRunner(reading.graph_def, graph, ports_of(runs)) for name, runs in levels}


class GraphRunner:
    """
    Attributes:
        problem: Why the layer cannot be run, or None.
        batch, steps: The sizes that the graph fixes, else None.
        takes_lengths: Whether the graph stops each row at its length.
        takes_carry: False where several leaves start from one tensor; they then start at zero.
    """

    def __init__(self, graph_def: Any, graph: GraphLayers, ports: Ports) -> None:
        self._tf = require("tensorflow", "Running a graph")
        self._source, self._patterns, self._ports = graph_def, graph.patterns, ports
        self.problem: str | None = None
        self.batch: int | None = None
        self.steps = ports.steps
        self.takes_lengths = ports.lengths is not None
        self.takes_carry = len(set(ports.initial)) == len(ports.initial)
        self._states = list(dict.fromkeys(place.tensor for place in ports.initial))
        self._results = [tensor for sequence in ports.outputs for tensor in sequence.tensors]
        self._results += [place.tensor for place in ports.final]
        try:
            self._prepare()
        except CannotRunError as error:
            self.problem = f"Its graph was not run because {error}."

    def __call__(
        self,
        inputs: np.ndarray,
        lengths: np.ndarray | None = None,
        carry: Leaves[np.ndarray] | None = None,
    ) -> GraphRun:
        """Runs `[batch, time, features]` inputs from the leaves of `carry`, by default zeros."""
        if self.problem:
            raise UnsupportedError(self.problem)
        ports, inputs = self._ports, np.asarray(inputs)
        feeds = dict(zip(ports.inputs.tensors, _arranged(inputs, ports.inputs), strict=True))
        feeds |= self._initial_states(len(inputs), carry)
        if ports.lengths is not None:
            full = np.full(len(inputs), inputs.shape[1])
            feeds[ports.lengths] = full if lengths is None else np.asarray(lengths)
        values = dict(zip(self._results, self._run(feeds), strict=True))
        leaves = zip(ports.final, ports.widths, strict=False)
        final = [values[tensor][:, start : start + width] for (tensor, start), width in leaves]
        outputs = [_batch_major(sequence, values) for sequence in ports.outputs]
        return GraphRun(final or None, np.concatenate(outputs, axis=-1) if outputs else None)

    def _prepare(self) -> None:
        ports, dropouts = self._ports, self._patterns.dropouts
        if not self._results:
            raise CannotRunError("it keeps neither the layer's outputs nor its whole final state")
        if len(set(ports.inputs.tensors)) < len(ports.inputs.tensors):
            raise CannotRunError("several of its steps read the same tensor")
        fed = [*ports.inputs.tensors, *self._states, *([ports.lengths] if ports.lengths else [])]
        self._subgraph = Subgraph(self._source, self._results, fed, dropouts)
        harmless = dropout_controls(dropouts)
        if needed := [node.name for node in self._subgraph.placeholders if node not in harmless]:
            raise CannotRunError(f"it needs other inputs too, {needed[:3]}")
        if any(self._patterns.constants.value(Tensor(n)) is None for n in self._subgraph.variables):
            raise CannotRunError("it needs variables that the checkpoint lacks")
        self._graph = self._imported(self._subgraph)
        self._find_sizes()

    def _imported(self, subgraph: Subgraph) -> Any:
        with self._tf.Graph().as_default() as graph:
            try:
                self._tf.import_graph_def(subgraph.graph_def, name="")
            except (ValueError, self._tf.errors.OpError) as error:
                raise CannotRunError(f"TensorFlow refuses it: {in_brief(error)}") from error
        return graph

    def _find_sizes(self) -> None:
        """Sizes that were known when the graph was built are constants all through it."""
        inputs = self._ports.inputs
        tensors = [inputs.tensors[0], *self._states]
        try:
            before = Subgraph(self._source, tensors, (), {}, cut_forbidden=True)
            graph = self._imported(before)
        except CannotRunError:
            return
        shape, *states = (graph.get_tensor_by_name(before.name(item)).shape for item in tensors)
        batches = [state[0] for state in states if state.rank == 2]
        if shape.rank == (2 if inputs.time_axis is None else 3):
            batches.insert(0, shape[int(inputs.time_axis == 0)])
            if inputs.time_axis is not None:
                self.steps = self.steps or shape[inputs.time_axis]
        self.batch = next((size for size in batches if size), None)

    def _initial_states(self, batch: int, carry: Leaves[np.ndarray] | None) -> dict[Tensor, Any]:
        leaves = list(zip(self._ports.initial, self._ports.widths, strict=True))
        states = {}
        for tensor in self._states:
            columns = max(place.start + width for place, width in leaves if place.tensor == tensor)
            states[tensor] = np.zeros((batch, columns))
        for ((tensor, start), width), leaf in zip(leaves, carry or (), strict=bool(carry)):
            states[tensor][:, start : start + width] = leaf
        return states

    def _run(self, feeds: dict[Tensor, Any]) -> list[np.ndarray]:
        v1, subgraph = self._tf.compat.v1, self._subgraph
        values = {subgraph.name(tensor): value for tensor, value in feeds.items()}
        for node in subgraph.variables:
            value = self._patterns.constants.value(Tensor(node))
            values[f"{subgraph.node_name(node)}/value:0"] = value
        for node in subgraph.placeholders:
            tensor = self._graph.get_tensor_by_name(subgraph.name(Tensor(node)))
            shape = [size or 1 for size in tensor.shape] if tensor.shape.rank else []
            values[tensor.name] = np.full(shape, 0.5 if tensor.dtype.is_floating else 0)
        assignments = [op for op in self._graph.get_operations() if op.type == "AssignVariableOp"]
        config = v1.ConfigProto(
            device_count={"GPU": 0}, operation_timeout_in_ms=1000 * TIME_LIMIT_SECONDS
        )
        # The graph runs once or twice, and as written.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        try:
            with v1.Session(graph=self._graph, config=config) as session:
                session.run(assignments, values)
                return session.run([subgraph.name(tensor) for tensor in self._results], values)
        except (ValueError, self._tf.errors.OpError) as error:
            raise UnsupportedError(
                f"TensorFlow could not run its graph: {in_brief(error)}"
            ) from error


def _arranged(inputs: np.ndarray, sequence: Sequence) -> list[np.ndarray]:
    if sequence.time_axis is None:
        return list(inputs.swapaxes(0, 1))
    return [inputs.swapaxes(1, sequence.time_axis)]


def _batch_major(sequence: Sequence, values: dict[Tensor, np.ndarray]) -> np.ndarray:
    if sequence.time_axis is None:
        return np.stack([values[tensor] for tensor in sequence.tensors], axis=1)
    return values[sequence.tensors[0]].swapaxes(1, sequence.time_axis)
