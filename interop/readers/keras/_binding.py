"""Finds each planned weight in each of Keras's three layouts, by filling in `Plan.keys`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from interop._errors import InteropError
from interop.readers.keras._plan import Member, Plan, Slot
from interop.readers.keras._trackable import Trackable

Stored = TypeVar("Stored")
_WEIGHT_NAMES = {"kernel", "recurrent_kernel", "bias", "embeddings", "gamma", "beta", "alpha"}
_WEIGHT_NAMES |= {"moving_mean", "moving_variance"}


def misfit(detail: str) -> InteropError:
    return InteropError(
        f"The architecture does not fit the weights: {detail}. "
        "Check that both come from the same model."
    )


def weight_name(key: str) -> str:
    """Such as "kernel", from "dense/kernel_1:0"."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", key.rpartition("/")[2])


def _align(
    plans: Sequence[Plan], every: Sequence[Stored], weighted: Sequence[Stored]
) -> Iterable[tuple[Plan, Stored]]:
    """Pairs layers with what is stored for them. Keras goes by order, since names may differ."""
    certain = [plan for plan in plans if plan.has_slots]
    possible = [p for p in plans if p.has_slots or p.holds_opaque]
    for candidates, stored in (
        (certain, weighted),
        (possible, weighted),
        (plans, every),
        ([plan for plan in plans if plan.kind != "input"], every),
    ):
        if len(candidates) == len(stored):
            return zip(candidates, stored, strict=True)
    raise misfit(f"it has {len(certain)} layers with weights, and the file has {len(weighted)}")


# The .h5 layout of Keras 1 and 2: one flat list of weights for each layer of the outermost model.


def bind_lists(model: Plan, groups: Mapping[str, list[str]]) -> None:
    weighted = [name for name, keys in groups.items() if keys]
    by_name = {plan.name: plan for plan in model.members}
    certain = {plan.name for plan in model.members if plan.has_slots}
    possible = certain | {p.name for p in model.members if p.holds_opaque}
    if certain <= set(weighted) <= possible:
        pairs: Iterable[tuple[Plan, str]] = ((by_name[name], name) for name in weighted)
    else:
        pairs = _align(model.members, list(groups), weighted)
    for plan, name in pairs:
        if not (plan.members and _bind_by_scope(plan, name, groups[name])):
            bind_list(plan, groups[name])


def bind_list(plan: Plan, keys: list[str]) -> None:
    """Hands out `keys` in Keras's order: the trainable weights of every layer, then the others."""
    if plan.is_opaque:
        plan.keys = keys
        return
    trainable, frozen = _weight_order(plan)
    first_uses: dict[tuple[str, int], int] = {}
    order = [
        (owner, index, first_uses.setdefault(owner.identity(index), len(first_uses)))
        for owner, index in trainable + frozen
    ]
    if len(first_uses) != len(keys):
        if plan.holds_opaque:
            plan.refuse("it holds a custom layer whose weights cannot be told from the others")
            plan.members, plan.wiring, plan.keys = [], None, keys
            return
        raise misfit(f"{plan.name!r} needs {len(first_uses)} arrays, and the file has {len(keys)}")
    if plan.class_name == "Bidirectional":  # Freezing one direction changes their order.
        keys = sorted(keys, key=lambda key: "/backward_" in key and "/forward_" not in key)
    for owner in plan.walk():
        owner.keys = [""] * len(owner.slots)
    for owner, index, position in order:
        key, slot = keys[position], owner.slots[index]
        if weight_name(key) in _WEIGHT_NAMES - {slot.name}:
            raise misfit(f"{key} stands where the {slot.name} of {owner.name!r} should")
        owner.keys[index] = key


def _weight_order(plan: Plan) -> tuple[list[tuple[Plan, int]], list[tuple[Plan, int]]]:
    trainable = [(plan, i) for i, slot in enumerate(plan.slots) if slot.trainable]
    frozen = [(plan, i) for i, slot in enumerate(plan.slots) if not slot.trainable]
    for member in plan.members:
        more_trainable, more_frozen = _weight_order(member)
        trainable, frozen = trainable + more_trainable, frozen + more_frozen
    return (trainable, frozen) if plan.trainable else ([], trainable + frozen)


def _bind_by_scope(plan: Plan, group: str, keys: list[str]) -> bool:
    """Binds a nested model by the layer names in its weights' names, if those settle everything."""
    leaves: dict[str, list[Plan]] = defaultdict(list)
    for inner in plan.walk():
        if inner.slots or inner.is_opaque:
            leaves[inner.name].append(inner)
    found: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        scopes = [part for part in key.removeprefix(group).split("/")[:-1] if part in leaves]
        if not scopes:
            return False
        found[scopes[0]].append(key)
    plans = [inner for same_name in leaves.values() for inner in same_name]
    if any(inner.slots and len(found[inner.name]) != len(inner.slots) for inner in plans):
        return False
    for inner in plans:
        bind_list(inner, found[inner.name])
    return True


# The layout of .keras and .weights.h5: paths of attributes, with layers named after their classes.


def bind_paths(model: Plan, tensors: Mapping[str, np.ndarray]) -> None:
    below: dict[str, list[str]] = defaultdict(list)
    for key in tensors:
        parts = key.split("/")
        for length in range(1, len(parts)):
            below["/".join(parts[:length]) + "/"].append(key)
    # Keras 2.12 and 2.13 walk another attribute, which lists each layer with weights twice.
    old = "layers/" not in below and "_layer_checkpoint_dependencies/" in below
    container = "_layer_checkpoint_dependencies" if old else "layers"
    saved: dict[tuple[str, int], str] = {}

    def bind(plan: Plan, prefix: str) -> None:
        if plan.is_opaque:
            plan.keys = below.get(prefix, [])
        plan.keys += [find(plan, slot, prefix) for slot in plan.slots]
        if plan.slots and (extra := set(below.get(prefix, ())) - set(plan.keys)):
            unknown = [key for key in extra if "seed_generator" not in key]
            if unknown:
                raise misfit(f"{plan.name!r} has no use for {min(unknown)}")
        if plan.wiring is None:
            for member in plan.members:
                bind(member, f"{prefix}layer/")
            return
        layers = [member for member in plan.members if member.kind != "function"]
        steps = [1 + (old and (layer.has_slots or layer.is_opaque)) for layer in layers]
        names = _group_names([layer.class_name for layer in layers], steps)
        for layer, name in zip(layers, names, strict=True):
            bind(layer, f"{prefix}{container}/{name}/")

    def find(plan: Plan, slot: Slot, prefix: str) -> str:
        steps = [
            _group_names(step.class_names)[step.position] if isinstance(step, Member) else step
            for step in slot.path
        ]
        key = prefix + "/".join([*steps, "vars", str(slot.position)])
        if key in tensors:
            saved[slot.owner, slot.position] = key
            return key
        if (slot.owner, slot.position) not in saved:  # A shared object is saved only once.
            raise misfit(f"the {slot.name} of {plan.name!r} should be at {key}")
        return saved[slot.owner, slot.position]

    bind(model, "")


def _group_names(class_names: Sequence[str], steps: Sequence[int] | None = None) -> list[str]:
    names, used = [], Counter[str]()
    for class_name, step in zip(class_names, steps or [1] * len(class_names), strict=True):
        words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name.split(">")[-1])
        name = words.lower()
        names.append(f"{name}_{used[name]}" if used[name] else name)
        used[name] += step
    return names


# TensorFlow's object graph: attributes again, with a model's layers numbered.


def bind_objects(plan: Plan, stored: Trackable) -> None:
    if plan.is_opaque:
        plan.keys = list(dict.fromkeys(_keys_below(stored, set())))
    present: set[str] = set()
    for slot in plan.slots:
        holder = stored
        for step in slot.path:
            name = str(step.position) if isinstance(step, Member) else step
            holder = holder.children.get(name, Trackable())
        keys = {name: child.key for name, child in holder.children.items() if child.key}
        if slot.name not in keys:
            raise misfit(f"the file has no {slot.name} for {plan.name!r}")
        plan.keys.append(keys[slot.name])
        present.update(keys.values())
    if extra := present - set(plan.keys):
        raise misfit(f"{plan.name!r} has no use for {min(extra)}")
    if plan.wiring is not None:
        every, weighted = (_numbered(stored, stem) for stem in ("layer", "layer_with_weights"))
        for member, child in _align(plan.members, every, weighted):
            bind_objects(member, child)
    elif plan.members:
        bind_objects(plan.members[0], stored.children.get("layer", Trackable()))


def _numbered(stored: Trackable, stem: str) -> list[Trackable]:
    names = [name for name in stored.children if re.fullmatch(rf"{stem}-\d+", name)]
    return [stored.children[name] for name in sorted(names, key=lambda name: (len(name), name))]


def _keys_below(stored: Trackable, seen: set[Trackable]) -> Iterator[str]:
    seen.add(stored)
    if stored.key is not None:
        yield stored.key
    for child in stored.children.values():
        if child not in seen:
            yield from _keys_below(child, seen)
