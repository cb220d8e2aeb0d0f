"""What can be told of a path or a file before any reader opens it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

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


def as_path(value: Any, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike) or str(value).lstrip().startswith('{"'):
        raise InteropError(
            f"{argument} must be the path of a file, and got a {type(value).__name__} that is not. "
            "Write it to a file; for a model in memory, use from_keras, from_torch or from_flax."
        )
    return Path(value).expanduser()


def is_safetensors(path: Path) -> bool:
    """The length of the header in eight bytes, which is far below 2**32, and then JSON."""
    return first_bytes(path)[4:9] == b"\0\0\0\0{"


def is_pattern(path: Path) -> bool:
    """Whether TensorFlow would take the path for a glob pattern."""
    return bool(set("*?[") & set(str(path)))
