"""Cells that add behaviour to another cell."""

from jaxrnn.wrappers._device import DeviceWrapper
from jaxrnn.wrappers._dropout import DropoutWrapper
from jaxrnn.wrappers._residual import ResidualWrapper

__all__ = ["DeviceWrapper", "DropoutWrapper", "ResidualWrapper"]
