"""PyTorch's recurrent modules and state dicts."""

from interop.writers.torch._network import network, run
from interop.writers.torch._state_dict import load, other_tensors, write

__all__ = ["load", "network", "other_tensors", "run", "write"]
