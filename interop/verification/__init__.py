"""Runs a file in the framework that wrote it, and compares that with what jaxrnn made of it."""

from interop.verification._compare import compare
from interop.verification._report import Comparison, Verification
from interop.verification._verify import record, verify

__all__ = ["Comparison", "Verification", "compare", "record", "verify"]
