"""Where the fused kernel can run, and where it is the default. An obstacle says why not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Engine, Shape
from jaxrnn.activations import Activation
from jaxrnn.engines._recurrence import Recurrence, Weights
from jaxrnn.engines.fused._plan import LARGEST_TEAM, MOST_UNITS

# By major compute capability, the widths at which the kernel has passed `pytest -m gpu` and has
# beaten the scan engine. Only there does engine="auto" take it.
PROVEN_WIDTHS: dict[int, range] = {}

HOPPER = 9
_H100_PROCESSORS = 132
_OLDEST_JAX = (0, 11, 2)
# A gate outside [0, 1] would let a GRU's state grow without bound.
_GATES = ("sigmoid", "hard_sigmoid_keras2", "hard_sigmoid_keras3")
_ACTIVATIONS = ("tanh", "hard_tanh", "softsign", *_GATES)


def gpu_generation() -> int | None:
    """The major compute capability of the default device, if that is one of NVIDIA's."""
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else None


def gpu_processors() -> int:
    """Of the default device; without a GPU, those of an H100."""
    return getattr(jax.local_devices()[0], "core_count", _H100_PROCESSORS)


def may_take_kernel(engine: Engine) -> bool:
    return engine == "fused" or (engine == "auto" and gpu_generation() in PROVEN_WIDTHS)


def obstacle_to_default(units: int) -> str | None:
    if (generation := gpu_generation()) is None:
        return "the default device is not an NVIDIA GPU"
    if units not in PROVEN_WIDTHS.get(generation, ()):
        return "the fused kernel has not been measured to win at this width on this GPU"
    return None


def obstacle_in_call(
    recurrence: Recurrence, weights: Weights, activations: Sequence[Activation], shape: Shape
) -> str | None:
    """`activations` are the cell's activation and gate function, and `shape` is of its inputs."""
    units, rows = len(weights.recurrent["hidden"].kernel), math.prod(shape[:-2])
    if len(weights.recurrent) > 1:
        return "the fused kernel has one recurrent product, so no projection or reset_after=False"
    if weights.pointwise:
        return "the fused kernel has no peepholes"
    for fn, known in zip(activations, (_ACTIVATIONS, _GATES), strict=False):
        if fn not in known:
            return f"the fused kernel needs one of the bounded functions {known}, not {fn!r}"
    if recurrence.state_dtype != jnp.float32 or recurrence.dtype.itemsize < 2:
        return "the fused kernel computes in float32, bfloat16 or float16 only"
    if not _allows_tf32(recurrence.precision):
        return f"the fused kernel multiplies as TF32 does, not at precision {recurrence.precision}"
    if units > MOST_UNITS:
        return f"the fused kernel holds at most {MOST_UNITS} units, not {units}"
    if max(rows, shape[-2]) >= 2**30:
        return "the fused kernel takes fewer than 2**30 rows, and fewer than 2**30 steps"
    return None


def obstacle_in_lowering(module: Any) -> str | None:
    """`module` is the `ModuleContext` of a lowering rule."""
    if tuple(module.platforms) != ("cuda",):
        return f"the fused kernel needs an NVIDIA GPU, not {' and '.join(module.platforms)}"
    if (generation := gpu_generation()) not in (None, HOPPER):
        return f"the fused kernel needs compute capability {HOPPER} (Hopper), not {generation}"
    if gpu_processors() < LARGEST_TEAM:  # Blocks that wait for each other must all be running.
        return f"the fused kernel needs {LARGEST_TEAM} multiprocessors, not {gpu_processors()}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"the fused kernel needs jax {'.'.join(map(str, _OLDEST_JAX))} or later"
    if _is_partitioned(module.axis_context):
        return "the program spans devices whose mesh is unknown here: use jax.set_mesh"
    return None


def _is_partitioned(context: Any) -> bool:
    """Whether the compiler, rather than `shard_map`, divides the program among devices."""
    if hasattr(context, "manual_axes"):
        return any(
            n > 1 for axis, n in context.mesh.shape.items() if axis not in context.manual_axes
        )
    return context.num_devices > 1


def _allows_tf32(precision: Any) -> bool:
    try:
        return lax.Precision(precision) != lax.Precision.HIGHEST
    except ValueError:  # A pair of precisions, or a named algorithm.
        return False
