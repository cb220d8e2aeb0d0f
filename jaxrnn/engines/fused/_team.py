"""Where a thread is, and which work is its own."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array


class Place(NamedTuple):
    """A `team` runs one `share` of the rows of one `sweep`."""

    team: Array
    share: Array
    sweep: Array
    block: Array
    thread: Array


def split(number: Array, size: int) -> tuple[Array, Array]:
    """`divmod` for numbers that are not negative."""
    return lax.div(number, jnp.int32(size)), lax.rem(number, jnp.int32(size))


def deal(items: int, worker: Array, workers: int) -> tuple[Array | bool, list[Array]]:
    """Whether `worker` gets any of the items, and which. One that runs out repeats the last."""
    dealt = [worker + turn * workers for turn in range(math.ceil(items / workers))]
    if items > workers and items % workers:
        dealt[-1] = jnp.minimum(dealt[-1], items - 1)
    return items >= workers or worker < items, dealt
