"""Recurrent cells."""

from jaxrnn.cells._gru import CudnnCompatibleGRUCell, GRUCell
from jaxrnn.cells._lstm import LSTMCell, LSTMState
from jaxrnn.cells._multi import MultiRNNCell
from jaxrnn.cells._simple import SimpleRNNCell

__all__ = [
    "CudnnCompatibleGRUCell",
    "GRUCell",
    "LSTMCell",
    "LSTMState",
    "MultiRNNCell",
    "SimpleRNNCell",
]
