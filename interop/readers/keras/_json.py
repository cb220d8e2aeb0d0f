"""Decodes Keras's JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from interop._errors import InteropError
from interop._files import check_file
from interop._limits import check_config


def read_json(path: Path, origin: object) -> dict[str, Any]:
    """As `decode`, of a file. Messages speak of `origin`."""
    check_file(path)
    check_config(str(origin), path.stat().st_size)
    return decode(path.read_bytes(), origin)


def decode(text: str | bytes, origin: object) -> dict[str, Any]:
    """The JSON object in `text`, in which Keras's encodings of tuples and shapes become lists."""
    check_config(str(origin), len(text))
    try:
        config = plain(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InteropError(
            f"The architecture in {origin} is not valid JSON ({error}). "
            "Pass the text that Keras's model.to_json() gives."
        ) from error
    if not isinstance(config, dict):
        raise InteropError(f"{origin} is not a Keras architecture, as from model.to_json().")
    return config


def plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("class_name") in ("__tuple__", "TensorShape", "__numpy__", "__tensor__"):
        return plain(value["items"] if "items" in value else value.get("config", {}).get("value"))
    if value.get("type") == "ndarray":
        return value.get("value")
    return {key: plain(item) for key, item in value.items()}


def objects_in(value: Any) -> Iterator[Mapping[str, Any]]:
    """Every JSON object in `value`, outer ones first."""
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)
