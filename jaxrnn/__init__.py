"""Recurrent networks for JAX, as Flax NNX modules."""

from jaxrnn import activations
from jaxrnn._bucketing import Batch, bucket_by_length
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
from jaxrnn.control import LoopResult, scan, switch, while_loop
from jaxrnn.decoding import Decoded, Sampler, beam_search, decode
from jaxrnn.engines._choices import EngineChoice, which_engine
from jaxrnn.persistence import from_config, get_config, load, register, save
from jaxrnn.wrappers import (
    AttentionState,
    AttentionWrapper,
    BahdanauAttention,
    DeviceWrapper,
    DropoutWrapper,
    LuongAttention,
    ResidualWrapper,
)

__all__ = [
    "RNN",
    "AttentionState",
    "AttentionWrapper",
    "BahdanauAttention",
    "Batch",
    "Bidirectional",
    "CudnnCompatibleGRUCell",
    "Decoded",
    "DeviceWrapper",
    "DropoutWrapper",
    "EngineChoice",
    "GRUCell",
    "LSTMCell",
    "LSTMState",
    "LoopResult",
    "LuongAttention",
    "MultiRNNCell",
    "ResidualWrapper",
    "Sampler",
    "SimpleRNNCell",
    "StackedRNN",
    "activations",
    "beam_search",
    "bucket_by_length",
    "decode",
    "dynamic_rnn",
    "from_config",
    "get_config",
    "load",
    "register",
    "save",
    "scan",
    "switch",
    "which_engine",
    "while_loop",
]
