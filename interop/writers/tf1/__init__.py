"""TensorFlow 1's own cells: in a graph, and in a checkpoint."""

from interop.writers.tf1._checkpoint import run_checkpoint, write_checkpoint
from interop.writers.tf1._graph import (
    LSTM_SCOPES,
    Tf1Graph,
    assign,
    placeholder_for,
    session,
    variable_name,
)

__all__ = [
    "LSTM_SCOPES",
    "Tf1Graph",
    "assign",
    "placeholder_for",
    "run_checkpoint",
    "session",
    "variable_name",
    "write_checkpoint",
]
