"""Inputs, and what the source's own framework made of them."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from interop._description import Cell, Layer
from interop._errors import MissingExtraError
from interop._load import read
from interop._parts import cells_of, hidden_features, in_features
from interop._probes import BATCH, STEPS, ragged_lengths
from interop._quiet import in_brief
from interop._source import Description, Hints

_KEPT_BYTES = 32 << 20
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
        if sum(array.nbytes for array in _arrays(self.outline)) >= _KEPT_BYTES:
            gc.collect()  # Keras's objects refer to each other, and would keep their weights.


class Source:
    """A file, and what the user has said about it."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self._hints = path, hints
        # Reading first also refuses files that are damaged, too large or link to others.
        description = read(path, self.hints())
        arrays = list(_arrays(description))
        self._is_whole = sum(array.nbytes for array in arrays) < _KEPT_BYTES
        # A large model is not held while the framework makes its own copy.
        blanks: dict[int, Any] = {
            id(array): np.broadcast_to(np.zeros((), array.dtype), array.shape) for array in arrays
        }
        self.outline = description if self._is_whole else copy.deepcopy(description, blanks)

    def hints(self) -> Hints:
        """A new object for each reading, since it remembers what it was asked."""
        given = self._hints
        return Hints(
            architecture=given.architecture,
            values=given.values,
            assume_defaults=given.assume_defaults,
        )

    def layers(self) -> dict[str, Layer]:
        """With their weights."""
        return (self.outline if self._is_whole else read(self.path, self.hints())).layers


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
    widths = [width for cell in cells_of(layer) for width in _state_widths(cell)]
    carry = [rng.uniform(-1, 1, (batch, width)).astype(np.float32) for width in widths]
    starts = (carry, [np.zeros_like(leaf) for leaf in carry]) if takes_carry else (None, None)
    thorough, from_zeros = (Run(inputs, lengths, s, *run(inputs, lengths, s)) for s in starts)
    return LayerRecording(reference, thorough, from_zeros._replace(initial_carry=None))


def _state_widths(cell: Cell) -> list[int]:
    return [hidden_features(cell)] * (cell.kind == "lstm") + [len(cell.recurrent_kernel)]


def _arrays(description: Description) -> Iterator[np.ndarray]:
    yield from description.tensors.values()
    for cell in (cell for layer in description.layers.values() for cell in cells_of(layer)):
        yield from (value for value in vars(cell).values() if isinstance(value, np.ndarray))
