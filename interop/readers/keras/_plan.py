"""What an architecture says about each layer, before any weights are matched to it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from interop._graph import Graph

PYTHON_CODE = "it is Python code, which is never run"  # Why a subclassed model cannot run.


class Member(NamedTuple):
    """One of the cells of a StackedRNNCells, given the classes of all of them."""

    position: int
    class_names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Slot:
    """One weight that a layer has.

    Attributes:
        shape: With None for a size that the config does not give; None for any shape.
        path: The attributes that lead from the layer to the object that holds the weight.
        position: Among that object's weights.
        owner: Equal for objects with the same name and config, which may be one shared object.
    """

    name: str
    shape: tuple[int | None, ...] | None
    trainable: bool = True
    path: tuple[str | Member, ...] = ()
    position: int = 0
    owner: str = ""

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(size in (None, own) for size, own in zip(self.shape, shape, strict=True))
        )


@dataclass(eq=False, kw_only=True)
class Plan:
    """One layer. The weights' layout fills `keys`, and then it becomes an `Operation`.

    Attributes:
        trainable: The layer's own flag, which decides the order of the weights in a file.
        frozen: By the flag of a wrapper around it, or by those of all the cells in it.
        keys: The tensors of `slots` in their order, or all those of an unrunnable layer.
        members: The layers of a model in the file's order, or the one in a TimeDistributed.
        wiring: Of a model. Its nodes hold plans in place of operations.
        make_layer: Of a recurrent layer: takes the arrays of `slots`.
    """

    name: str
    class_name: str
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    keeps_mask: bool = False
    trainable: bool = True
    frozen: bool = False
    policy: str = "float32"
    slots: list[Slot] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    members: list[Plan] = field(default_factory=list)
    wiring: Graph | None = None
    make_layer: Callable[..., Any] | None = None

    def refuse(self, reason: str) -> None:
        self.kind, self.slots = "unrunnable", []
        self.options = {"class_name": self.class_name, "reason": reason}

    def identity(self, index: int) -> tuple[str, int]:
        """Of a slot. Equal for the weights of a layer that is used in several nested models."""
        return self.name + self.slots[index].owner, index

    def walk(self) -> Iterator[Plan]:
        yield self
        for member in self.members:
            yield from member.walk()

    @property
    def has_slots(self) -> bool:
        return any(plan.slots for plan in self.walk())

    @property
    def holds_opaque(self) -> bool:
        return any(plan.is_opaque for plan in self.walk())

    @property
    def is_opaque(self) -> bool:
        """Whether the layer may hold weights that its config does not tell of."""
        return self.kind == "unrunnable" and not self.members


def unrunnable(name: str, class_name: str, reason: str) -> Plan:
    plan = Plan(name=name, class_name=class_name, kind="unrunnable")
    plan.refuse(reason)
    return plan


def owned(
    slots: Sequence[Slot], config: Mapping[str, Any], path: tuple[str | Member, ...] = ()
) -> list[Slot]:
    """`slots` as the weights, in order, of the object that has `config`."""
    simple = {key: value for key, value in config.items() if not isinstance(value, Mapping)}
    owner = json.dumps(simple, sort_keys=True, default=str)
    return [
        Slot(slot.name, slot.shape, slot.trainable, path, position, owner)
        for position, slot in enumerate(slots)
    ]
