"""Powers of two that bring float32 values into the range of float16.

Float16 has the mantissa of TF32 at half the size, but overflows at 65504 and loses bits below
6e-5. Scaled to a largest magnitude near 2**14, values down to 2**-28 of it keep every bit.
"""

import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array

_ONE = 1 << 23  # One unit of float32's exponent field, which is biased by 127.
_HEADROOM = 14


def scales(largest: Array) -> tuple[Array, Array]:
    """`(up, down)`, with `up * down == 1` and `largest * up` in [2**14, 2**15) where possible.

    Both are normal numbers even for zero, infinity or NaN, so they neither make nor hide a NaN.
    """
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & (255 * _ONE)
    down = jnp.maximum(exponent - _HEADROOM * _ONE, _ONE)
    up = 254 * _ONE - down
    return lax.bitcast_convert_type(up, jnp.float32), lax.bitcast_convert_type(down, jnp.float32)
