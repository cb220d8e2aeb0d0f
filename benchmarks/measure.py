"""Checks that a case's candidates agree, then times them in turns."""

import statistics
import time
from dataclasses import dataclass

import jax
import numpy as np

from benchmarks.case import Candidate, Candidates, Case

_FEWEST_ROUNDS = 5
_TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Measurement:
    seconds: float
    compile_seconds: float | None
    temporary_bytes: int | None


def measure(case: Case, seconds: float) -> dict[str, Measurement]:
    """Median times. Taking turns exposes all candidates to the same drift of the machine."""
    candidates = case.build()
    _check_agreement(case, candidates)
    times: dict[str, list[float]] = {name: [] for name in candidates}
    start, rounds = time.perf_counter(), 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() - start < seconds:
        rounds += 1
        for name, candidate in candidates.items():
            times[name].append(_one_turn(candidate))
    return {
        name: Measurement(statistics.median(times[name]), c.compile_seconds, c.temporary_bytes)
        for name, c in candidates.items()
    }


def _one_turn(candidate: Candidate) -> float:
    # The previous candidate's threads spin for a moment after their work.
    time.sleep(_TURN_SECONDS)
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(candidate.run())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _check_agreement(case: Case, candidates: Candidates) -> None:
    results = {name: jax.block_until_ready(c.run()) for name, c in candidates.items()}
    if case.compared is None:
        return
    # Accelerators multiply float32 with a shorter mantissa by default.
    tolerance = 1e-4 if jax.default_backend() == "cpu" else 2e-2
    (_, ours), *peers = (
        (name, [_as_numpy(leaf) for leaf in jax.tree.leaves(case.compared(result))])
        for name, result in results.items()
    )
    for name, theirs in peers:
        for a, b in zip(ours, theirs, strict=True):
            error = np.linalg.norm(a - b) / max(float(np.linalg.norm(a)), 1e-30)
            if not error <= tolerance:
                raise SystemExit(f"{case.name}: {name} differs from jaxrnn by {error:.1e}.")


def _as_numpy(leaf: object) -> np.ndarray:
    return np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf, np.float64)
