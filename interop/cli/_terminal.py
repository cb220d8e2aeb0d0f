"""Prints results, progress and errors. Whatever came from a file stays plain text."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# The library's messages name keyword arguments, and here the remedy is an option.
_OPTIONS = {
    "assume_defaults=True": "--assume-defaults",
    "architecture=": "--architecture",
    "values=": "--set",
    "model.layers[name] or --layer": "--layer",
    "--force (overwrite=True)": "--force",
    "lstm_scope": "--lstm-scope",
    "lengths=True": "--lengths",
}
_ONE_VALUE = re.compile(r"values=\{'([^']*)': '?(\w+)'?\}")


def plain(text: object) -> str:
    """One line, with control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(*lines: object, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def in_command_terms(message: object) -> str:
    text = _ONE_VALUE.sub(lambda m: f"--set {shlex.quote(f'{m[1]}={m[2]}')}", str(message))
    return re.sub("|".join(map(re.escape, _OPTIONS)), lambda m: _OPTIONS[m[0]], text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table(*(Column(title, overflow="fold") for title in header), box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    # In a pipe, a row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 10_000, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    say("", *(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress(message: str) -> Iterator[None]:
    """A spinner with the elapsed time in a terminal, and one line anywhere else."""
    if not sys.stderr.isatty():
        say(f"{message} ...", error=True)
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        display.add_task(plain(message), total=None)
        yield
