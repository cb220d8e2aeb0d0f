"""Prints the peak memory of `jaxrnn convert`, on Linux, for each given destination suffix."""

import sys

from benchmarks.cases.files import keras_file, python

HUGE = {"500 MB embedding": (240_000, 512, 1), "500 MB of LSTMs": (1_000, 1_984, 4)}
_PEAK = r"""
import re, sys, jax, flax.nnx, h5py, keras, tensorflow, tf_keras
from interop.cli import main
# getrusage would count the peak of the parent process too.
peak = lambda: 1024 * int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
before = peak()
try:
    main(sys.argv[1:])
finally:
    print(peak() - before)
"""


def _print_peak_memory(suffixes: list[str]) -> None:
    print("| Model | Destination | Peak above the imports, in file sizes |\n|---|---|--:|")
    for name, size in HUGE.items():
        path = keras_file(size)
        for suffix in suffixes:
            printed = python("-c", _PEAK, "convert", path, path.with_name(f"new{suffix}")).run()
            print(f"| {name} | {suffix} | {int(printed.split()[-1]) / path.stat().st_size:.2f} |")


if __name__ == "__main__":
    _print_peak_memory(sys.argv[1:] or [".safetensors", ".keras"])
