"""Loops and branches that are written for one example and run on a batch."""

from jaxrnn.control._scan import scan
from jaxrnn.control._switch import switch
from jaxrnn.control._while_loop import LoopResult, while_loop

__all__ = ["LoopResult", "scan", "switch", "while_loop"]
