"""Groups ragged examples into batches of a few shapes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn._checks import checked_size
from jaxrnn._types import PyTree


class Batch(NamedTuple):
    """Padded examples, as NumPy arrays.

    Attributes:
        data: One example's structure, with a leading batch axis on each leaf.
        lengths: The same structure with each leaf's lengths `[batch]`. A scalar has length 1.
        indices: Each row's position among the examples; -1 for a filler row, whose lengths are 0.
    """

    data: PyTree
    lengths: PyTree
    indices: np.ndarray


def bucket_by_length(
    examples: Iterable[PyTree],
    *,
    batch_size: int,
    num_buckets: int = 4,
    pad_value: Any = 0,
    seed: int | np.random.Generator | None = None,
) -> Iterator[Batch]:
    """Yields every example once, in batches of at most `num_buckets` shapes.

    The buckets' bounds are those that pad least. They depend on the examples alone, so a jitted
    function compiles once for each bucket however many epochs follow. All batches have
    `batch_size` rows: a bucket's last one is filled up with rows of length 0.

    Args:
        examples: Each is a sequence (an array or list with time first), or a tuple or dict of
            sequences and scalars, such as `(source, target, label)`. Its longest sequence of
            varying length picks its bucket.
        batch_size: Rows in each batch.
        num_buckets: The most shapes.
        pad_value: Fills the padding and the filler rows; one number, or one for each leaf.
        seed: Shuffles examples and batches. Pass a new number for each epoch, or one generator.
            With None, short buckets come first and examples keep their order within each.

    Example:
        >>> texts = [[1, 2], [3, 4, 5, 6, 7], [8]]
        >>> for batch in jaxrnn.bucket_by_length(texts, batch_size=2, num_buckets=2):
        ...     print(batch.data.tolist(), batch.lengths.tolist(), batch.indices.tolist())
        [[1, 2], [8, 0]] [2, 1] [0, 2]
        [[3, 4, 5, 6, 7], [0, 0, 0, 0, 0]] [5, 0] [1, -1]
    """
    batch_size = checked_size("batch_size", batch_size)
    num_buckets = checked_size("num_buckets", num_buckets)
    flat = [jax.tree.flatten(example, lambda node: isinstance(node, list)) for example in examples]
    if not flat:
        return iter(())
    structure = flat[0][1]
    for index, (leaves, other) in enumerate(flat):
        if other != structure or not leaves:
            raise ValueError(
                f"Example {index} has the structure {other}, and example 0 has {structure}. All "
                "need the same one, with each sequence as a list or an array."
            )
    pads = jax.tree.leaves(jax.tree.broadcast(pad_value, structure.unflatten(range(len(leaves)))))
    columns = list(map(_Column, zip(*(leaves for leaves, _ in flat), strict=True), pads))
    varying = [column.lengths for column in columns if np.ptp(column.lengths)]
    lengths = np.max(varying or [columns[0].lengths], axis=0)
    buckets = np.searchsorted(_best_bounds(lengths, num_buckets), lengths)

    random = None if seed is None else np.random.default_rng(seed)
    plan = []
    for bucket in range(buckets.max() + 1):
        members = np.flatnonzero(buckets == bucket)
        widths = [column.lengths[members].max() for column in columns]
        members = members if random is None else random.permutation(members)
        filled = np.pad(members, (0, -len(members) % batch_size), constant_values=-1)
        plan += [(rows, widths) for rows in filled.astype(np.int32).reshape(-1, batch_size)]
    if random is not None:
        random.shuffle(plan)

    def gather(rows: np.ndarray, widths: list[int]) -> Batch:
        parts = (column.gather(rows, width) for column, width in zip(columns, widths, strict=True))
        data, lengths = map(structure.unflatten, zip(*parts, strict=True))
        return Batch(data, lengths, rows)

    return (gather(*batch) for batch in plan)


class _Column:
    """One leaf of every example."""

    def __init__(self, leaves: Iterable[Any], pad_value: Any) -> None:
        self.arrays = [np.asarray(leaf) for leaf in leaves]
        self.lengths = np.array([len(a) if a.ndim else 1 for a in self.arrays], np.int32)
        # An empty list says nothing about the dtype or the features.
        telling = {i: a for i, a in enumerate(self.arrays) if a.shape != (0,)} or {
            0: self.arrays[0]
        }
        first, self.model = next(iter(telling.items()))
        for index, array in telling.items():
            if array.dtype.kind in "OSU":
                raise ValueError(f"Example {index} holds text or objects. Encode them as numbers.")
            if (array.ndim, array.shape[1:]) != (self.model.ndim, self.model.shape[1:]):
                raise ValueError(
                    f"Example {index} has a leaf of shape {array.shape} where example {first} has "
                    f"{self.model.shape}. Only the first axis may differ in size."
                )
        self.padding = np.array(pad_value).astype(
            np.result_type(*{a.dtype for a in telling.values()})
        )
        if self.padding.dtype.kind in "iub" and self.padding != pad_value:
            raise ValueError(
                f"pad_value={pad_value} does not fit a leaf of {self.padding.dtype}. Give each "
                "leaf its own, in the structure of an example."
            )

    def gather(self, rows: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.where(rows >= 0, self.lengths[rows], 0)
        data = np.full((len(rows), width, *self.model.shape[1:]), self.padding)
        for row in np.flatnonzero(lengths):
            data[row, : lengths[row]] = self.arrays[rows[row]]
        return data if self.model.ndim else data[:, 0], lengths


def _best_bounds(lengths: np.ndarray, count: int) -> np.ndarray:
    """At most `count` ascending widths that hold all lengths in the fewest steps."""
    widths, examples = np.unique(lengths, return_counts=True)
    if count >= len(widths):
        return widths
    below = np.concatenate([[0], np.cumsum(examples)])
    # cost[k, j]: the fewest steps for the first j widths in k buckets, whose last starts at split.
    cost = np.full((count + 1, len(widths) + 1), np.inf)
    cost[0, 0] = 0
    split = np.zeros(cost.shape, int)
    for end, width in enumerate(widths, 1):
        options = cost[:-1, :end] + width * (below[end] - below[:end])
        cost[1:, end], split[1:, end] = options.min(1), options.argmin(1)
    ends = [len(widths)]
    for buckets in range(count, 1, -1):
        ends.append(split[buckets, ends[-1]])
    return widths[np.array(ends[::-1]) - 1]
