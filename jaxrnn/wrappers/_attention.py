"""Attention over a memory, such as an encoder's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._checks import checked_size
from jaxrnn._context import Context
from jaxrnn._layout import Layout
from jaxrnn._masking import zero_skipped
from jaxrnn._meshes import with_whole_features
from jaxrnn._placement import colocate
from jaxrnn._types import Array, PyTree, in_common_dtype, promote, shapes_of
from jaxrnn.wrappers._base import Wrapper
from jaxrnn.wrappers._scores import new_kernel, product


class AttentionState(NamedTuple):
    """The carry of an `AttentionWrapper`.

    Attributes:
        inner: The wrapped cell's carry.
        context: What the last step read from the memory, which joins the next step's input.
        alignments: The last step's weights, `[*batch, memory time]`.
    """

    inner: PyTree
    context: Array
    alignments: Array


jax.export.register_namedtuple_serialization(
    AttentionState, serialized_name="jaxrnn.AttentionState"
)


class AttentionWrapper(Wrapper):
    """Lets a cell read from a memory at each step.

        inner', h  = cell(inner, concat(x, context))
        alignments = softmax(attention(h, memory))      over the memory's valid positions
        read       = alignments @ memory

    With `attention_features`, output and new context are both `concat(h, read) @ W`. Without, the
    new context is `read` and the output is `concat(h, read)`. The wrapped cell's `in_features` is
    therefore the width of `x` plus that of the context.

    The memory arrives at the call, as `constants=wrapper.prepare(memory, lengths)`, so one module
    serves memories of any length. The carry is an `AttentionState(inner, context, alignments)`, of
    which state dropout reaches only `inner`.

    Args:
        cell: Any cell, wrapper or stack that takes and returns one array of features.
        attention: `LuongAttention`, `BahdanauAttention`, or a module with the same members.
        attention_features: If given, `W` exists and has this many columns.
        return_alignments: Makes each step's output the pair `(output, alignments)`. It may be
            assigned later, or set with `nnx.view`.
        memory_name: The key of this wrapper's entry in `constants`. Wrappers in one model need
            different names; join their constants with `|`.
        rngs: Draws the initial weights; the wrapper does not keep it.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> cell = jaxrnn.AttentionWrapper(
        ...     jaxrnn.GRUCell(3 + 4, 5, rngs=rngs), jaxrnn.LuongAttention(5, 4, rngs=rngs),
        ...     return_alignments=True, rngs=rngs,
        ... )
        >>> constants = cell.prepare(jnp.ones((2, 8, 4)), [8, 2])
        >>> _, (y, alignments) = jaxrnn.dynamic_rnn(cell, jnp.ones((2, 6, 3)), constants=constants)
        >>> y.shape, alignments[1, 0, :3].tolist()
        ((2, 6, 9), [0.5, 0.5, 0.0])
    """

    def __init__(
        self,
        cell: Any,
        attention: Any,
        *,
        attention_features: int | None = None,
        return_alignments: bool = False,
        memory_name: str = "memory",
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(cell)
        if not all(hasattr(attention, a) for a in ("keys", "query_features", "memory_features")):
            raise TypeError(
                f"attention must be a score module, not {attention!r}. Pass "
                "jaxrnn.LuongAttention(...) or jaxrnn.BahdanauAttention(...)."
            )
        self.attention = attention
        self.return_alignments = return_alignments
        self.memory_name = memory_name
        kernel = None
        if attention_features is not None:
            attention_features = checked_size("attention_features", attention_features)
            shape = attention.query_features + attention.memory_features, attention_features
            dtype = getattr(attention, "param_dtype", jnp.float32)
            kernel = new_kernel(rngs, shape, dtype)
        self.attention_features = attention_features
        self.attention_kernel = nnx.data(kernel)

    def set_view(self, return_alignments: bool | None = None) -> None:
        """Serves `nnx.view`.

        Args:
            return_alignments: If True, each step returns `(output, alignments)`.
        """
        if return_alignments is not None:
            self.return_alignments = return_alignments

    def prepare(
        self, memory: Array, memory_lengths: Any = None, *, mask: Any = None
    ) -> dict[str, dict[str, Array]]:
        """The `constants` for one memory. It uses parameters, so call it inside the loss.

        What the padding holds, even NaN, changes no result and no gradient. A row without a valid
        position gets zero alignments and reads zeros.

        Args:
            memory: `[*batch, memory time, memory_features]`.
            memory_lengths: Integers `[*batch]`; later positions are padding.
            mask: Flags `[*batch, memory time]`; positions marked False are padding.
        """
        values = jnp.asarray(memory)
        if values.ndim < 2 or values.shape[-1] != self.attention.memory_features:
            raise ValueError(
                f"memory has shape {values.shape}, but the attention needs [*batch, time, "
                f"memory_features={self.attention.memory_features}]."
            )
        layout = Layout(values.shape[:-2], values.shape[-2], time_major=False)
        lengths = layout.checked_lengths(memory_lengths, "memory_lengths")
        valid = layout.valid_steps(lengths, layout.checked_flags("mask", mask))
        valid = jnp.ones_like(values[..., 0], bool) if valid is None else valid
        values = zero_skipped(valid, values)
        keys = self.attention.keys(values)
        return {self.memory_name: {"values": values, "keys": keys, "valid": valid}}

    @property
    def num_feature_axes(self) -> int:
        return 1

    def start(self, inputs: PyTree, context: Context) -> AttentionState:
        values = self._memory(inputs, context)["values"]
        batch_shape, dtype = inputs.shape[:-1], promote(values.dtype, jnp.float32)
        width = self.attention_features or self.attention.memory_features
        joined = jax.ShapeDtypeStruct((*batch_shape, inputs.shape[-1] + width), inputs.dtype)
        return AttentionState(
            self.inner.start(joined, context.child("attending")),
            jnp.zeros((*batch_shape, width), dtype),
            jnp.zeros(values.shape[:-1], dtype),
        )

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        memory = self._memory(inputs, context)
        if not isinstance(carry, tuple | list) or len(carry) != 3:
            raise ValueError(
                f"The carry has shape {shapes_of(carry)}, but AttentionWrapper needs (inner, "
                "context, alignments). Use initialize_carry(...)._replace(inner=...)."
            )
        # The context is kept wide, and must not widen the cell's 16-bit arithmetic.
        fed = carry[1].astype(promote(inputs.dtype, memory["keys"].dtype))
        inner, query = self.inner.advance(carry[0], _join(inputs, fed), context.child("attending"))
        if getattr(query, "shape", ())[-1:] != (self.attention.query_features,):
            raise ValueError(
                f"The wrapped cell returned shape {shapes_of(query)}, but the attention needs one "
                f"array of query_features={self.attention.query_features} features."
            )
        memory = colocate(memory, query)
        scores = self.attention(query, memory["keys"])
        alignments = _masked_softmax(scores, memory["valid"])
        weights = alignments.astype(scores.dtype)
        read = product(self.attention, "...s,...sm->...m", weights, memory["values"])
        outputs = _join(query, read)
        if self.attention_kernel is not None:
            kernel = self.attention_kernel[...]
            outputs = read = product(self.attention, "...i,io->...o", outputs, kernel)
        state = AttentionState(inner, read.astype(alignments.dtype), alignments)
        return state, (outputs, alignments) if self.return_alignments else outputs

    def _memory(self, inputs: PyTree, context: Context) -> dict[str, Array]:
        constants = context.constants
        memory = constants.get(self.memory_name) if isinstance(constants, Mapping) else None
        if not isinstance(memory, Mapping) or set(memory) != {"values", "keys", "valid"}:
            raise ValueError(
                f"AttentionWrapper found no prepared {self.memory_name!r} in its constants. Pass "
                "constants=wrapper.prepare(memory, memory_lengths), also to initialize_carry."
            )
        if not hasattr(inputs, "shape") or inputs.shape[:-1] != memory["values"].shape[:-2]:
            raise ValueError(
                f"AttentionWrapper got a step of input of shape {shapes_of(inputs)} and a memory "
                f"of shape {memory['values'].shape}. Pass one array with the memory's batch axes."
            )
        return dict(memory)


def _join(left: Array, right: Array) -> Array:
    return jnp.concatenate(in_common_dtype(*map(with_whole_features, (left, right))), -1)


def _masked_softmax(scores: Array, valid: Array) -> Array:
    """In at least 32 bits. A row without a valid position gets zeros, where -inf would give NaN."""
    scores = scores.astype(promote(scores.dtype, jnp.float32))
    lowest = jnp.finfo(scores.dtype).min
    return zero_skipped(valid, jax.nn.softmax(jnp.where(valid, scores, lowest)))
