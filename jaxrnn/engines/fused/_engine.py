"""Offers the fused passes as an engine."""

from jaxrnn.engines._choices import Request
from jaxrnn.engines._fitting import TwoPassEngine
from jaxrnn.engines._program import Target
from jaxrnn.engines._recurrence import Recurrence, Rows, Weights
from jaxrnn.engines.fused._passes import FusedPasses


def fused_engine(recurrence: Recurrence, reverse: bool, request: Request) -> TwoPassEngine:
    def passes(_: Target, weights: Weights, rows: Rows) -> FusedPasses:
        return FusedPasses(recurrence, weights, rows, reverse, request)

    # The compiler cannot divide a kernel among devices.
    return TwoPassEngine(recurrence, reverse, lambda *_: passes, by_shard=True)
