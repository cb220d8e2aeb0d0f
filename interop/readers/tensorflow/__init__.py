"""Reads TensorFlow's checkpoints, SavedModels and frozen graphs.

A graph is read by its structure, in stages: `_dataflow` gives one form to both kinds of control
flow, `_steps` finds each application of a cell, `_threads` follows the state from step to step,
`_towers` finds the wrappers and stacks, `_directions` how they pair up, and `_layers` describes the
result. Names decide only where there is no graph (`_names`).
"""

from interop.readers.tensorflow._locate import recognises
from interop.readers.tensorflow._read import read

__all__ = ["read", "recognises"]
