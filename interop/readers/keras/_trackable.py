"""TensorFlow's object graph as plain data, for the Keras models that are stored in one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Trackable:
    """One object of a TF2 checkpoint or SavedModel. Children may be shared and may form cycles.

    Attributes:
        children: By local name, in the file's order.
        key: Of a variable: its name among the tensors.
        metadata: Of a Keras layer or model in a SavedModel: its decoded JSON.
    """

    children: dict[str, Trackable] = field(default_factory=dict)
    key: str | None = None
    metadata: dict[str, Any] | None = None
