"""Powers of two that bring float32 values into the range of float16.

Float16 has the mantissa of TF32 at half the size, but overflows at 65504 and loses bits below
6e-5. Scaled to a largest magnitude near 2**14, values down to 2**-28 of it keep every bit.
"""

import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array

_ONE = 1 << 23  # One unit of float32's exponent field.
_BIAS, _HEADROOM = 127, 14


def exponent_of(largest: Array) -> Array:
    """The bits of a power of two near `largest`, which compare as the magnitudes do.

    Its floor keeps the factors below normal numbers, and costs no normal number a bit.
    """
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & (255 * _ONE)
    return jnp.maximum(exponent, (2 * _HEADROOM + 1) * _ONE)


def factor_up(exponent: Array) -> Array:
    """Brings the largest value into [2**14, 2**15)."""
    return _as_float((_BIAS + _HEADROOM) * _ONE - (exponent - _BIAS * _ONE))


def factor_down(exponent: Array, *, first: bool) -> Array:
    """Undoes the scaling of one side of a product.

    The `first` to be applied removes the headroom of both, so that nothing overflows in between.
    """
    return _as_float(exponent - 2 * _HEADROOM * _ONE if first else exponent)


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
