"""The tensors of a TF1 or TF2 checkpoint, through TensorFlow's own reader."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from interop._errors import InteropError, damaged
from interop._extras import require
from interop._files import check_file, is_pattern
from interop._limits import check_tensors

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_TF1_OPTIMISERS = "Adam|AdamW|Adamax|AdaMax|Nadam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|adam_[mv]"
_TRAINING_ONLY = re.compile(
    rf".*/({_TF1_OPTIMISERS})(_\d+)?|(.*/)?beta[12]_power(_\d+)?"
    r"|.*/\.OPTIMIZER_SLOT/.*|(.*/)?optimizer/.*/VARIABLE_VALUE"
)


@dataclass
class Checkpoint:
    """
    Attributes:
        tensors: The numeric tensors by key.
        skipped: The keys of optimisers' state and of what is not an array of numbers.
        object_graph: A TF2 checkpoint's serialised `TrackableObjectGraph`.
    """

    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    object_graph: bytes | None = None


def read_checkpoint(prefix: Path) -> Checkpoint:
    files = _files_of(prefix)
    tf = require("tensorflow", "Reading a TensorFlow checkpoint")
    try:
        with _without_wildcards(prefix, files) as plain:
            return _read(prefix, tf.compat.v1.train.NewCheckpointReader(str(plain)))
    except InteropError:
        raise
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError, KeyError) as error:
        raise damaged(f"The checkpoint {prefix}", error) from error


def _read(prefix: Path, reader: Any) -> Checkpoint:
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    checkpoint = Checkpoint()
    wanted = []
    for key in sorted(shapes):
        numeric = dtypes[key].is_numeric or dtypes[key].is_bool
        if numeric and not _TRAINING_ONLY.fullmatch(key):
            wanted.append(key)
        elif key != _OBJECT_GRAPH:
            checkpoint.skipped.append(key)
    check_tensors(prefix, [(shapes[key], dtypes[key].size) for key in wanted])
    checkpoint.tensors = {key: np.asarray(reader.get_tensor(key)) for key in wanted}
    if shapes.get(_OBJECT_GRAPH) == []:
        checkpoint.object_graph = reader.get_tensor(_OBJECT_GRAPH)
    return checkpoint


def _files_of(prefix: Path) -> list[Path]:
    """The index and every shard, or the one file of a V1 checkpoint; each must be there."""
    index = Path(f"{prefix}.index")
    if prefix.is_file() and not index.exists():
        check_file(prefix)
        return [prefix]
    shard = re.compile(re.escape(prefix.name) + r"\.data-\d{5}-of-(\d{5})")
    siblings = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    counts = {int(match[1]) for path in siblings if (match := shard.fullmatch(path.name))} or {1}
    # An earlier save may have left shards of another count; the index says which ones it needs.
    sets = [
        [index, *(Path(f"{prefix}.data-{at:05}-of-{count:05}") for at in range(count))]
        for count in sorted(counts)
    ]
    complete = [files for files in sets if all(path.exists() for path in files)]
    if not complete:
        missing = [path.name for path in sets[0] if not path.exists()]
        raise InteropError(
            f"The checkpoint {prefix} lacks {', '.join(missing[:5])}. "
            "Copy its index and all of its data shards into one folder."
        )
    files = sorted({path for files in complete for path in files})
    for path in files:
        if path == index or path.stat().st_size:  # A shard that no variable went to is empty.
            check_file(path)
    return files


@contextmanager
def _without_wildcards(prefix: Path, files: list[Path]) -> Iterator[Path]:
    """TensorFlow takes a prefix for a glob pattern, so one such as `run[1]/model` needs links."""
    if not is_pattern(prefix):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in files:
            Path(folder, "model" + path.name.removeprefix(prefix.name)).symlink_to(path)
        yield Path(folder, "model")
