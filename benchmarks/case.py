"""What a benchmark is made of."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Candidate:
    """One way to do a case's work. `run` returns its result, and the runner waits for it."""

    run: Callable[[], Any]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


Candidates = dict[str, Candidate]


@dataclass(frozen=True)
class Case:
    """Work that several candidates do.

    Attributes:
        name: The row of the table.
        build: Makes the candidates by name, ours first. Ratios are their time over the first's.
        compared: Picks the part of a result on which all candidates must agree. None if they
            compute different functions on purpose, or draw different random numbers.
        group: Cases of one group are summed up by the geometric mean of their ratios.
    """

    name: str
    build: Callable[[], Candidates]
    compared: Callable[[Any], Any] | None = lambda result: result
    group: str | None = None


def compiled(fn: Callable[..., Any], *args: Any) -> Candidate:
    """`jax.jit(fn)(*args)`. Compile time includes tracing, with empty caches."""
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(fn).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory = program.memory_analysis()
    return Candidate(lambda: program(*args), seconds, memory and memory.temp_size_in_bytes)
