"""Finds an expression for a value that a model computes between its layers.

The trace says which tensors the value depends on. Known expressions of those tensors are then
tried on samples of several shapes and of very different magnitudes, which expose a clip or a
shift that ordinary values would hide. A value that no expression reproduces is not guessed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import jaxrnn
from interop._graph import python_index
from interop.describe import _recipes as recipes
from interop.describe._recipes import ALL, Op

_MOST_JOINED = 4
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Term:
    """An expression: its value on each sample, and how to make it from the glue's arguments."""

    values: list[np.ndarray]
    make: Callable[[Op, Callable[[int], Any]], Any]
    sources: frozenset[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values[0].shape


def source(position: int, values: list[np.ndarray]) -> Term:
    return Term(values, lambda op, argument: argument(position), frozenset([position]))


def applied(recipe: Callable[..., Any], *terms: Term) -> Term:
    samples = zip(*(term.values for term in terms), strict=True)
    with np.errstate(all="ignore"):
        values = [np.asarray(recipe(_compute, *sample)) for sample in samples]
    return Term(
        values,
        lambda op, argument: recipe(op, *(term.make(op, argument) for term in terms)),
        frozenset().union(*(term.sources for term in terms)),
    )


def explain(target: list[np.ndarray], sources: Sequence[Term], valid: Term | None) -> Term | None:
    """An expression of all of `sources` that equals `target`. It may also use the mask `valid`."""
    needed = frozenset().union(*(term.sources for term in sources))
    if valid is not None and len(sources) > 1:
        needed -= valid.sources
        sources = [term for term in sources if not term.sources <= valid.sources] or sources
    for base in [*_bases(sources), *([] if valid is None else [valid])]:
        if base.sources >= needed and (found := _match(target, base, valid)):
            return found
    joined = _match_in_parts(target, sources, valid)
    return joined if joined and joined.sources >= needed else None


def _bases(sources: Sequence[Term]) -> Iterator[Term]:
    yield from sources
    if not 1 < len(sources) <= _MOST_JOINED:
        return
    if len({term.shape for term in sources}) == 1:
        total = sources[0]
        for term in sources[1:]:
            total = applied(lambda op, a, b: op("add", a, b), total, term)
        yield total
    if len({term.shape[:-1] for term in sources}) == 1:
        yield from (applied(_join, *order) for order in itertools.permutations(sources))


def _match(target: list[np.ndarray], base: Term, valid: Term | None) -> Term | None:
    """Tries a reduction, a reduction and then a function, and a function and then a reduction."""
    shape = target[0].shape
    reduced = [term for term in _reductions(base, valid) if term.shape == shape]
    if not reduced:
        return None
    candidates = itertools.chain(
        reduced,
        (changed for term in reduced for changed in _functions(term, target)),
        (term for changed in _functions(base) for term in _reductions(changed, valid)),
    )
    return next((term for term in candidates if _agree(term.values, target)), None)


def _match_in_parts(
    target: list[np.ndarray], sources: Sequence[Term], valid: Term | None
) -> Term | None:
    """A concatenation of expressions, found from left to right."""
    parts: list[Term] = []
    while target[0].ndim > 1 and target[0].shape[-1]:
        attempts = (
            _match([values[..., : term.shape[-1]] for values in target], term, valid)
            for term in sources
        )
        if (part := next(filter(None, attempts), None)) is None:
            return None
        parts.append(part)
        target = [values[..., part.shape[-1] :] for values in target]
    return applied(_join, *parts) if parts else None


def _reductions(term: Term, valid: Term | None) -> Iterator[Term]:
    yield term
    rank, is_float = len(term.shape), term.values[0].dtype.kind == "f"
    if rank == 2 and not is_float:
        nonzero = applied(lambda op, ids: op("not_equal", ids, 0), term)
        yield nonzero
        yield applied(lambda op, m: op("sum", op("cast", m, dtype="int32"), axis=1), nonzero)
    if not is_float:
        return
    yield applied(lambda op, x: op("expand_dims", x, axis=-1), term)
    if term.shape[-1] == 1:
        yield applied(recipes.first_feature, term)
    if rank == 3:
        for step in (-1, 0):
            yield applied(partial(_one_function, "get_item", key=[ALL, step]), term)
        for name in ("mean", "max", "sum"):
            yield applied(partial(_one_function, name, axis=1), term)
    masks = [valid] if rank == 3 and valid is not None and term.shape[:2] == valid.shape else []
    for mask in masks:
        for recipe in (recipes.fill_masked, _last_valid, _valid_sum, _valid_mean, _valid_max):
            yield applied(recipe, term, mask)
    if rank == 3 and term.shape[-1] % 2 == 0:
        ends = partial(_both_ends, half=term.shape[-1] // 2)
        yield applied(ends, term)
        yield from (applied(ends, term, mask) for mask in masks)


def _functions(term: Term, target: list[np.ndarray] | None = None) -> Iterator[Term]:
    if term.values[0].dtype.kind != "f":
        return
    if target is not None:
        largest = np.argmax(np.abs(term.values[0]))
        if divisor := float(term.values[0].flat[largest]):
            factor = float(target[0].flat[largest]) / divisor
            yield applied(lambda op, x: op("multiply", x, factor), term)
    for name in jaxrnn.activations.NAMES:
        yield applied(partial(_one_function, "activation", activation=name), term)
    yield applied(recipes.approximate_gelu, term)


def _one_function(function: str, op: Op, x: Any, **keywords: Any) -> Any:
    return op(function, x, **keywords)


def _join(op: Op, *parts: Any) -> Any:
    return op("concatenate", *parts, axis=-1)


def _valid_sum(op: Op, x: Any, valid: Any) -> Any:
    return op("sum", recipes.fill_masked(op, x, valid), axis=1)


def _valid_mean(op: Op, x: Any, valid: Any) -> Any:
    count = op("sum", op("cast", valid, dtype="float32"), axis=1, keepdims=True)
    return op("divide", _valid_sum(op, x, valid), op("maximum", count, 1.0))


def _valid_max(op: Op, x: Any, valid: Any) -> Any:
    return op("max", recipes.fill_masked(op, x, valid, _LOWEST), axis=1)


def _last_valid(op: Op, x: Any, valid: Any) -> Any:
    count = op("sum", op("cast", valid, dtype="int32"), axis=1, keepdims=True)
    return _valid_sum(op, x, op("equal", recipes.positions(op, valid), count))


def _both_ends(op: Op, x: Any, valid: Any = None, *, half: int) -> Any:
    """The output at which each direction of a bidirectional layer finishes."""
    last = op("get_item", x, key=[ALL, -1]) if valid is None else _last_valid(op, x, valid)
    forward = op("get_item", last, key=[ALL, [None, half, None]])
    return _join(op, forward, op("get_item", x, key=[ALL, 0, [half, None, None]]))


def _agree(found: list[np.ndarray], target: list[np.ndarray]) -> bool:
    for ours, theirs in zip(found, target, strict=True):
        if ours.shape != theirs.shape or ours.dtype.kind != theirs.dtype.kind:
            return False
        scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
        if not np.allclose(ours, theirs, rtol=2e-6, atol=1e-6 * scale, equal_nan=True):
            return False
    return True


def _compute(function: str, *operands: Any, **keywords: Any) -> Any:
    """The `Op` for arrays."""
    if function == "activation":
        return np.asarray(jaxrnn.activations.get(keywords["activation"])(*operands))
    if function == "get_item":
        return operands[0][python_index(keywords["key"])]
    if function == "cast":
        return operands[0].astype(keywords["dtype"])
    return getattr(np, function)(
        *([operands] if function == "concatenate" else operands), **keywords
    )
