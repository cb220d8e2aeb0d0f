"""Keras's words for the parts of a recurrent layer, for reading and for writing."""

from __future__ import annotations

from interop._description import Kind, Merge

CLASS_NAMES: dict[Kind, str] = {"simple": "SimpleRNN", "lstm": "LSTM", "gru": "GRU"}
KINDS = {name: kind for kind, name in CLASS_NAMES.items()}

MERGE_MODES: dict[Merge, str | None] = {
    "concat": "concat",
    "sum": "sum",
    "mul": "mul",
    "average": "ave",
    "pair": None,
}
MERGES = {mode: merge for merge, mode in MERGE_MODES.items()}

# A "recurrent" operation has these options under the same names.
FLAGS = ("return_sequences", "return_state", "stateful", "unroll")
