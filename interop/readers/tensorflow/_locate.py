"""Finds the files of a checkpoint, a SavedModel or a frozen graph from any one name for it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from interop._errors import InteropError
from interop._files import first_bytes

_PART = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})", re.DOTALL)
_SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")  # Ends an index or a V1 checkpoint.
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*(?:#.*\s+)*"
_LATEST = re.compile(_TEXT_START + rb'model_checkpoint_path:\s*(".*")')
# The first node's length, then its name and the tag of its operation.
_BINARY_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w./>-]+\x12")
_TEXT_GRAPH = re.compile(_TEXT_START + rb"node\s*[{:]")
_BINARY_SAVED_MODEL = b"\x08\x01\x12"


@dataclass(frozen=True)
class Files:
    """Where a model's graph and variables are. A frozen graph has no `prefix`."""

    graph: Path | None = None
    prefix: Path | None = None
    saved_model: bool = False


def recognises(path: Path) -> bool:
    if path.is_dir() and not _beside(path, ".index").exists():
        return bool(_saved_model_in(path) or _prefixes_in(path))
    return _is_state_file(path) or _from_name(path) is not None


def locate(path: Path) -> Files:
    path = path.absolute()  # TensorFlow would take a name such as gs://x for a remote one.
    if path.is_dir() and not _beside(path, ".index").exists():
        return _saved_model_in(path) or _checkpoint(_latest_in(path))
    files = _checkpoint(_latest_in(path.parent)) if _is_state_file(path) else _from_name(path)
    if files is None:
        raise InteropError(f"{path} is not a TensorFlow checkpoint, SavedModel or graph.")
    return files


def is_graph_def(start: bytes) -> bool:
    return bool(_BINARY_GRAPH.match(start) or _TEXT_GRAPH.match(start))


def is_saved_model(start: bytes) -> bool:
    text = re.match(_TEXT_START + rb"(saved_model_schema_version|meta_graphs)\b", start)
    return start.startswith(_BINARY_SAVED_MODEL) or bool(text)


def _from_name(path: Path) -> Files | None:
    if not path.exists() or path.is_dir():
        return _checkpoint(path) if _has_parts(path) else None
    if not path.is_file():
        return None
    start = first_bytes(path)
    if is_graph_def(start):
        return Files(graph=path)
    if is_saved_model(start):
        return _saved_model(path)
    if path.name in (*_SAVED_MODEL_NAMES, "keras_metadata.pb", "fingerprint.pb"):
        return _saved_model_in(path.parent)
    if part := _PART.fullmatch(path.name):
        return _checkpoint(path.with_name(part[1]))
    return _checkpoint(path) if _has_parts(path) or _is_table(path) else None


def _saved_model_in(folder: Path) -> Files | None:
    graph = next((folder / name for name in _SAVED_MODEL_NAMES if (folder / name).exists()), None)
    return _saved_model(graph) if graph else None


def _saved_model(graph: Path) -> Files:
    return Files(graph, graph.parent / "variables" / "variables", saved_model=True)


def _checkpoint(prefix: Path) -> Files:
    if prefix.parts[-2:] == ("variables", "variables") and (
        saved := _saved_model_in(prefix.parent.parent)
    ):
        return saved
    graph = _beside(prefix, ".meta")
    return Files(graph if graph.exists() else None, prefix)


def _beside(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def _has_parts(prefix: Path) -> bool:
    return prefix.parent.is_dir() and prefix in _prefixes_in(prefix.parent)


def _prefixes_in(folder: Path) -> list[Path]:
    parts = [part for path in folder.iterdir() if (part := _PART.fullmatch(path.name))]
    # Other programs put a .meta file beside a model too.
    return sorted({folder / p[1] for p in parts if p[2] != "meta" or _is_table(folder / p[1])})


def _is_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def _is_state_file(path: Path) -> bool:
    return path.is_file() and bool(_LATEST.match(first_bytes(path, 4096)))


def _latest_in(folder: Path) -> Path:
    """The folder's only checkpoint, or the one that its `checkpoint` file names."""
    prefixes = _prefixes_in(folder)
    state = folder / "checkpoint"
    if state.is_file() and (latest := _LATEST.match(first_bytes(state, 4096))):
        # The path is often one on the machine that trained the model, so only its end counts.
        escaped = latest[1][1:-1].decode("unicode_escape", errors="replace")
        name = PureWindowsPath(escaped.encode("latin-1", "replace").decode(errors="replace")).name
        if folder / name in prefixes or (folder / name).is_file():
            return folder / name
    if len(prefixes) != 1:
        names = [prefix.name for prefix in prefixes]
        raise InteropError(
            f"{folder} holds the checkpoints {names}, and nothing says which is meant. Name one."
            if names
            else f"{folder} lacks the checkpoint that its `checkpoint` file names. Copy it there."
        )
    return prefixes[0]
