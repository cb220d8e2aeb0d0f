"""Recurrent networks for JAX, as Flax NNX modules."""

from jaxrnn import activations
from jaxrnn._dynamic_rnn import dynamic_rnn
from jaxrnn._layers import RNN, Bidirectional, StackedRNN
from jaxrnn.cells import (
    CudnnCompatibleGRUCell,
    GRUCell,
    LSTMCell,
    LSTMState,
    MultiRNNCell,
    SimpleRNNCell,
)
from jaxrnn.wrappers import DeviceWrapper, DropoutWrapper, ResidualWrapper

__all__ = [
    "RNN",
    "Bidirectional",
    "CudnnCompatibleGRUCell",
    "DeviceWrapper",
    "DropoutWrapper",
    "GRUCell",
    "LSTMCell",
    "LSTMState",
    "MultiRNNCell",
    "ResidualWrapper",
    "SimpleRNNCell",
    "StackedRNN",
    "activations",
    "dynamic_rnn",
]
