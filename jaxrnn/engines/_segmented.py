"""Bounds the memory that a long sequence takes when nothing is differentiated."""

from __future__ import annotations

import functools
from typing import Any

import jax

from jaxrnn._stateful import Snapshot
from jaxrnn._tracing import trace
from jaxrnn._types import Array, PyTree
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

    @jax.custom_jvp
    def run(_: list[Array], closure: list[Array]) -> PyTree:
        return parts(closure)

    run.defjvp(lambda primals, tangents: jax.jvp(whole, primals[:1], tangents[:1]))
    results, changes = run(for_whole, for_parts)
    snapshot.write(cell, changes)
    return results
