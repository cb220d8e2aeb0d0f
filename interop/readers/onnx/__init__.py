"""Reads the recurrent nodes and the other weights of an ONNX model."""

from interop.readers.onnx._read import read, recognises

__all__ = ["read", "recognises"]
