"""Bounds the memory that a long sequence takes when nothing is differentiated."""

from __future__ import annotations

import functools
from typing import Any

from jaxrnn._stateful import Snapshot
from jaxrnn._tracing import trace
from jaxrnn._types import PyTree
from jaxrnn.engines._program import shortcut
from jaxrnn.engines._remat import Advance, rematerialized

SEGMENT_STEPS = 512


def in_segments(advance: Advance, cell: Any, *arguments: Any) -> tuple[PyTree, PyTree]:
    """`advance(cell, *arguments)` a segment at a time; under a derivative, all at once.

    A backward pass needs every step anyway, and should not pay for recomputing them.
    """
    snapshot = Snapshot.of(cell)
    by_segment = functools.partial(rematerialized, advance, size=SEGMENT_STEPS)
    (whole, for_whole), (parts, for_parts) = (
        trace(lambda fn=fn: snapshot.call(lambda own: fn(own, *arguments)))
        for fn in (advance, by_segment)
    )
    if whole.must_stay_visible:
        results, changes = whole(for_whole)
    else:
        closures = for_parts, for_whole
        results, changes = shortcut(lambda _, c: parts(c[0]), lambda c: whole(c[1]), closures)
    snapshot.write(cell, changes)
    return results
