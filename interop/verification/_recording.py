"""Inputs, and what the source's own framework made of them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from interop._description import Layer
from interop._errors import MissingExtraError, in_brief
from interop._graph import Graph
from interop._parts import arrays_of, cells_of, in_features, state_widths
from interop._ports import BATCH, STEPS, enough_steps, graph_ports
from interop._probes import draw, ragged_lengths
from interop._source import Description

LARGE_BYTES = 32 << 20
Leaves = list[np.ndarray]


class NotComparedError(Exception):
    """Why some part cannot be run as a reference. The message continues "... because"."""


class Run(NamedTuple):
    """One batch-major call of a layer. Carries are leaves in jaxrnn's order; None is absent."""

    inputs: np.ndarray
    lengths: np.ndarray | None
    initial_carry: Leaves | None
    carry: Leaves | None
    outputs: np.ndarray | None


class LayerRecording(NamedTuple):
    """`thorough` has lengths and a non-zero carry where the reference takes them."""

    reference: str
    thorough: Run
    from_zeros: Run


class ModelRecording(NamedTuple):
    reference: str
    inputs: Leaves
    outputs: Leaves
    padded: bool


@dataclass
class Recording:
    """All that was run of one file.

    Attributes:
        outline: The source's description; its arrays may have shapes and no values.
        gaps: What could not be run, and why.
    """

    outline: Description
    layers: dict[str, LayerRecording] = field(default_factory=dict)
    model: ModelRecording | None = None
    gaps: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Notes a gap if the framework fails, which it may do with any exception."""
        try:
            yield
        except MissingExtraError:
            raise
        except NotComparedError as reason:
            self.gaps.append(f"{what}, because {reason}.")
        except Exception as error:
            self.gaps.append(f"{what}, because its framework raised {in_brief(error)!r}.")
        if sum(array.nbytes for array in arrays_in(self.outline)) >= LARGE_BYTES:
            gc.collect()  # Keras's objects refer to each other, and would keep their weights.


def record_layer(
    layer: Layer,
    reference: str,
    run: Callable[[np.ndarray, Any, Any], tuple[Leaves | None, np.ndarray | None]],
    *,
    batch: int | None = None,
    steps: int | None = None,
    takes_lengths: bool = True,
    takes_carry: bool = True,
) -> LayerRecording:
    """`run(inputs, lengths, carry)` gives `(carry, outputs)`; it gets None for what it lacks."""
    rng, batch, steps = np.random.default_rng(0), batch or BATCH, steps or STEPS
    inputs = rng.standard_normal((batch, steps, in_features(layer))).astype(np.float32)
    lengths = ragged_lengths(batch, steps) if takes_lengths else None
    widths = state_widths(layer)
    carry = [rng.uniform(-1, 1, (batch, width)).astype(np.float32) for width in widths]
    starts = (carry, [np.zeros_like(leaf) for leaf in carry]) if takes_carry else (None, None)
    thorough, from_zeros = (Run(inputs, lengths, s, *run(inputs, lengths, s)) for s in starts)
    return LayerRecording(reference, thorough, from_zeros._replace(initial_carry=None))


def check_runnable(graph: Graph) -> None:
    if obstacle := graph.why_it_cannot_run():
        raise NotComparedError(f"of {obstacle}")


def record_model(
    graph: Graph, reference: str, run: Callable[[Leaves], Leaves], *, padded: bool = True
) -> ModelRecording:
    """`run` takes one array for each input of the graph, and gives the outputs as a list."""
    ports = graph_ports(graph)
    inputs = draw(ports, np.random.default_rng(0), steps=enough_steps(graph), padded=padded)
    outputs = run(inputs)
    if not all(np.isfinite(output).any() for output in outputs):
        raise NotComparedError("the source itself gives no finite outputs for random inputs")
    return ModelRecording(reference, inputs, outputs, padded and has_padding(graph))


def has_padding(graph: Graph) -> bool:
    return any(port.padding is not None for port in graph_ports(graph))


def arrays_in(description: Description) -> Iterator[np.ndarray]:
    yield from description.tensors.values()
    for cell in (cell for layer in description.layers.values() for cell in cells_of(layer)):
        yield from arrays_of(cell)
