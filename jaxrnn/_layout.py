"""Finds the batch and time axes of a call, and checks lengths and masks against them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._checks import as_array, known_parts
from jaxrnn._types import Array, PyTree, Shape, is_static, shapes_of


class Layout(NamedTuple):
    batch_shape: Shape
    steps: int
    time_major: bool

    @classmethod
    def of(cls, inputs: PyTree, num_feature_axes: PyTree, *, time_major: bool) -> Layout:
        """`num_feature_axes` is a pytree with a number for each leaf, or one number.

        One number speaks of the leaf that leaves the most leading axes which all others share.
        """
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(inputs)]
        counts = jax.tree.leaves(num_feature_axes)
        if len(counts) == 1:
            counts *= len(shapes)
        ranks = {len(shape) - count for shape, count in zip(shapes, counts, strict=True)}
        shared = [
            rank
            for rank in sorted(ranks)
            if rank >= 1 and all(len(s) >= rank and s[:rank] == shapes[0][:rank] for s in shapes)
        ]
        if not shared:
            order = "[time, *batch" if time_major else "[*batch, time"
            raise ValueError(
                f"Inputs of shape {shapes_of(inputs)} do not share leading axes {order}] followed "
                f"by num_feature_axes={num_feature_axes} feature axes. Give every leaf the same "
                "batch and time axes."
            )
        leading = shapes[0][: shared[-1]]
        if time_major:
            return cls(leading[1:], leading[0], True)
        return cls(leading[:-1], leading[-1], False)

    def to_batch_major(self, tree: PyTree) -> PyTree:
        return self._move_time(tree, 0, len(self.batch_shape))

    def from_batch_major(self, tree: PyTree) -> PyTree:
        return self._move_time(tree, len(self.batch_shape), 0)

    def _move_time(self, tree: PyTree, source: int, destination: int) -> PyTree:
        if not self.time_major:
            return tree
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)

    def checked_lengths(self, seq_lengths: Any, name: str = "seq_lengths") -> Array | None:
        """Concrete lengths must lie in range; traced ones are clamped by `valid_steps`."""
        if seq_lengths is None:
            return None
        lengths = as_array(seq_lengths)
        if lengths.shape != self.batch_shape:
            raise ValueError(
                f"{name} has shape {lengths.shape}, but inputs with {self.steps} steps need "
                f"one length per row, shape {self.batch_shape}. Use mask= to mark single steps."
            )
        if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise ValueError(f"{name} must be integers, not {lengths.dtype}. Convert them.")
        for values in known_parts(lengths):
            too_long = values > self.steps if is_static(self.steps) else False
            if (wrong := values[(values < 0) | too_long]).size:
                raise ValueError(
                    f"{name} holds {wrong[0]}, but lengths must lie between 0 and the "
                    f"{self.steps} steps of the inputs. Check which axis is time, or clip them."
                )
        return lengths

    def checked_flags(self, name: str, flags: Any) -> Array | None:
        """A mask or resets, which have the inputs' leading axes."""
        if flags is None:
            return None
        flags = as_array(flags)
        needed = (
            (self.steps, *self.batch_shape) if self.time_major else (*self.batch_shape, self.steps)
        )
        if flags.shape != needed:
            raise ValueError(
                f"{name} has shape {flags.shape}, but the inputs need one flag for each row and "
                f"step, shape {needed}. Use seq_lengths= to give one length per row."
            )
        return flags

    def valid_steps(self, lengths: Array | None, mask: Array | None) -> Array | None:
        """The batch-major mask of the steps that both `lengths` and `mask` allow."""
        mask = self.as_flags(mask)
        if lengths is None:
            return mask
        lengths = jnp.asarray(lengths)
        lengths = lengths if lengths.dtype.itemsize >= 4 else lengths.astype(jnp.int32)
        positions = jax.lax.broadcasted_iota(
            lengths.dtype, (*[1] * lengths.ndim, self.steps), lengths.ndim
        )
        within = positions < lengths[..., None]
        return within if mask is None else within & mask

    def as_flags(self, flags: Array | None) -> Array | None:
        return None if flags is None else self.to_batch_major(jnp.asarray(flags).astype(bool))
