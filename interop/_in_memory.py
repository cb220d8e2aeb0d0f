"""Takes over weights that are already in memory: Keras's, PyTorch's, cuDNN's and Flax's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from interop._description import AnyCell, Layer
from interop._source import Description
from interop.model import Model
from interop.model._build import build_cell, build_layer
from interop.readers import cudnn, flax, keras, torch


def from_keras(source: Any) -> Any:
    """Takes over a model, recurrent layer or cell of Keras 3 or tf_keras, copying its weights.

    A model becomes an `interop.Model`. A layer becomes an `RNN` or `Bidirectional`, which gives the
    whole sequence whatever `return_sequences` says, and a cell becomes a cell. All are in eval
    mode. An LSTM's carry is `(c, h)` here and `[h, c]` in Keras.
    """
    found = keras.read_object(source)
    if isinstance(found, Description):
        found.check_recurrent(repr(source.name))
        return Model(found)
    return _build(found)


def from_torch(module: Any) -> Any:
    """The jaxrnn module, in eval mode, that computes what a recurrent PyTorch module does.

    `nn.LSTM`, `nn.GRU` and `nn.RNN` become an `RNN`, a `Bidirectional` or, with several layers, a
    `StackedRNN`, which is time-major unless the module has `batch_first=True`. Their cells become
    cells. An LSTM's carry is `(c, h)` here and `(h, c)` in PyTorch. The weights are copied.
    """
    return _build(torch.read_module(module))


def from_cudnn(
    buffer: Any,
    *,
    kind: Literal["lstm", "gru"],
    in_features: int,
    hidden_features: int,
    num_layers: int = 1,
    bidirectional: bool = False,
) -> Any:
    """The batch-major `StackedRNN` whose weights are cuDNN's flat `buffer`.

    The buffer does not record its sizes. cuDNN's two biases are summed wherever that is exact.

    Example:
        >>> buffer = np.zeros(3 * 5 * (2 + 5 + 2), np.float32)
        >>> layers = interop.from_cudnn(buffer, kind="gru", in_features=2, hidden_features=5)
        >>> layers(jnp.ones((4, 9, 2))).shape
        (4, 9, 5)
    """
    stack = cudnn.read_buffer(
        buffer,
        kind=kind,
        in_features=in_features,
        hidden_features=hidden_features,
        num_layers=num_layers,
        bidirectional=bidirectional,
    )
    return build_layer(stack)


def from_flax(module: Any, params: Mapping[str, Any] | None = None) -> Any:
    """The jaxrnn module that computes what one of Flax's recurrent modules does.

    Args:
        module: An `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`, or an `RNN` or
            `Bidirectional` of those, from NNX or Linen.
        params: For a Linen module, what its `init` returned, or the `"params"` of that.

    Example:
        >>> layer = interop.from_flax(nnx.RNN(nnx.LSTMCell(2, 5, rngs=nnx.Rngs(0))))
        >>> layer(jnp.ones((4, 9, 2))).shape
        (4, 9, 5)
    """
    converted = _build(flax.read_module(module, params))
    _copy_call_options(module, converted)
    return converted


def _build(part: Layer | AnyCell) -> Any:
    return build_layer(part) if isinstance(part, Layer) else build_cell(part)


def _copy_call_options(source: Any, target: Any) -> None:
    """Options of Flax's modules that are no part of a description."""
    for option in ("return_carry", "dtype"):
        if hasattr(source, option):
            setattr(target, option, getattr(source, option))
    for child in ("cell", "forward_rnn", "backward_rnn"):
        if hasattr(source, child):
            _copy_call_options(getattr(source, child), getattr(target, child))
