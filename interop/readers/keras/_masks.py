"""Tells whether a model's results depend on the release of Keras, through the rules for masks."""

from __future__ import annotations

from enum import IntEnum
from typing import cast

from interop._graph import Node
from interop.readers.keras._plan import Plan


class _Mask(IntEnum):
    NONE = 0
    CERTAIN = 1
    BY_RELEASE = 2  # A mask that some releases drop or combine in another way.
    DECIDES = 3  # Such a mask has changed this tensor's values.


def masks_depend_on_release(model: Plan) -> bool:
    return _through(model, _Mask.NONE) == _Mask.DECIDES


def _through(plan: Plan, mask: _Mask, node: Node | None = None) -> _Mask:
    """The state of the outputs of `plan`, given the worst state among its inputs."""
    if plan.wiring is not None:
        states = [mask] * len(plan.wiring.inputs)
        for inner in plan.wiring.nodes:
            sources = [states[ref.source] for ref in inner.inputs + inner.initial_state]
            states.append(_through(cast(Plan, inner.operation), max(sources, default=mask), inner))
        return max(states[ref.source] for ref in plan.wiring.outputs)
    if mask == _Mask.DECIDES:
        return mask
    if plan.kind == "masking" or plan.options.get("mask_zero"):
        return _Mask.CERTAIN
    given = node is not None and bool(node.masks)
    mask = _Mask.CERTAIN if given else mask
    if mask and plan.options.get("mode") in ("multiply", "maximum", "minimum"):
        return _Mask.DECIDES
    reads_mask = plan.kind in ("recurrent", "attention", "softmax", "time_distributed")
    if plan.kind == "time_distributed":
        inner_mask = _through(plan.members[0], mask)
        reads_mask = inner_mask == _Mask.DECIDES
    if mask == _Mask.BY_RELEASE and (reads_mask or plan.options.get("reduce") == "average"):
        return _Mask.DECIDES
    if plan.kind in ("merge", "concatenate", "time_distributed") or plan.options.get(
        "return_sequences"
    ):
        return _Mask.BY_RELEASE if mask else mask
    return mask if plan.keeps_mask else _Mask.NONE
