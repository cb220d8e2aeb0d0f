"""The fused engine: a whole recurrence in one GPU kernel."""

from jaxrnn.engines.fused._engine import fused_engine
from jaxrnn.engines.fused._support import may_take_kernel, obstacle_in_call, obstacle_to_default

__all__ = ["fused_engine", "may_take_kernel", "obstacle_in_call", "obstacle_to_default"]
