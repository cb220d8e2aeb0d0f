"""Cells that add behaviour to another cell."""

from jaxrnn.wrappers._attention import AttentionState, AttentionWrapper
from jaxrnn.wrappers._device import DeviceWrapper
from jaxrnn.wrappers._dropout import DropoutWrapper
from jaxrnn.wrappers._residual import ResidualWrapper
from jaxrnn.wrappers._scores import BahdanauAttention, LuongAttention

__all__ = [
    "AttentionState",
    "AttentionWrapper",
    "BahdanauAttention",
    "DeviceWrapper",
    "DropoutWrapper",
    "LuongAttention",
    "ResidualWrapper",
]
