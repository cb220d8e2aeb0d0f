"""Reads PyTorch's state dicts, pickled or in safetensors, and its modules in memory."""

from interop.readers.torch._read import read, read_module
from interop.readers.torch._tensors import recognises

__all__ = ["read", "read_module", "recognises"]
