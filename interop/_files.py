"""Checks that apply to a file of any format."""

from __future__ import annotations

from pathlib import Path

from interop._errors import InteropError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def first_bytes(path: Path, count: int = 512) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InteropError(f"{path} cannot be read: {error.strerror}.") from error


def check_file(path: Path) -> None:
    """Refuses a file that is missing or empty, or that only stands in for the real one."""
    if not path.exists():
        raise InteropError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise InteropError(f"{path} is not a regular file. Name the file itself.")
    start = first_bytes(path)
    if not start:
        raise InteropError(f"{path} is empty. Download or save it again.")
    if _LFS_POINTER in start[: len(_LFS_POINTER) + 3]:  # A byte order mark may come first.
        raise InteropError(
            f"{path} is a Git LFS pointer and not the file itself. "
            "Run `git lfs pull` in its repository, or download the raw file."
        )
