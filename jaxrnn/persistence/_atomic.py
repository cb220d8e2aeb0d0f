"""Writes files and folders so that a failure leaves the destination as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_path(
    destination: str | os.PathLike[str], *, replace_folder: bool = False
) -> Iterator[Path]:
    """Yields a path to write to, which becomes `destination` when the block ends without error.

    The path has the destination's name and lies in a hidden folder beside it. Make a file or a
    folder there; whatever else is made next to it, such as a checkpoint's shards, moves too.

    Args:
        destination: Its folder must exist. A symbolic link is followed and stays a link.
        replace_folder: Whether a new folder may replace one that is not empty.
    """
    target = Path(os.path.realpath(Path(destination).expanduser()))
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {destination}: there is no folder {target.parent}. Create it first."
        )
    try:
        scratch = Path(tempfile.mkdtemp(prefix=".jaxrnn-", dir=target.parent))
    except OSError as error:
        raise type(error)(f"Cannot write {destination}: {error.strerror}.") from error
    try:
        new, old, probe = scratch / "new", scratch / "old", scratch / "probe"
        new.mkdir()
        probe.touch()
        staged = new / Path(destination).absolute().name
        yield staged
        moves = {p: target if p == staged else target.with_name(p.name) for p in new.iterdir()}
        for source, place in moves.items():
            _check_replaceable(source, place, replace_folder)
            if source.is_file():  # Some writers make files that only their owner can read.
                shutil.copymode(place if place.exists() else probe, source)
        _flush(new)
        for source, place in moves.items():
            _move(source, place, aside=old)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(source: Path, place: Path, replace_folder: bool) -> None:
    if not place.exists():
        return
    if source.is_file() and place.is_dir():
        raise IsADirectoryError(f"{place} is a folder. Name a file to write.")
    if not (place.is_dir() if source.is_dir() else place.is_file()):
        kind = "folder" if source.is_dir() else "regular file"
        raise FileExistsError(f"{place} exists and is not a {kind}. Choose another name.")
    if place.is_dir() and not replace_folder and any(place.iterdir()):
        raise FileExistsError(f"The folder {place} is not empty. Remove it or choose another name.")


def _flush(folder: Path) -> None:
    """Without this, a power cut could keep the new name and lose the content."""
    for path in filter(Path.is_file, folder.rglob("*")):
        # Windows flushes only through a writable handle.
        with path.open("rb+" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())


def _move(source: Path, place: Path, aside: Path) -> None:
    if not place.is_dir():
        source.replace(place)
        return
    shutil.rmtree(aside, ignore_errors=True)
    place.rename(aside)  # No portable call swaps two folders.
    try:
        source.rename(place)
    except BaseException:
        aside.rename(place)
        raise
