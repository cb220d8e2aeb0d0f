"""Loading, saving, exporting and the command line, beside Keras's handling of the same model."""

import atexit
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.case import Candidate, Candidates, Case

# The vocabulary, the width and the number of LSTM layers.
SIZES = {"1 MB": (1_000, 128, 1), "100 MB": (32_000, 512, 4)}

Size = tuple[int, int, int]


def cases() -> Iterator[Case]:
    for name, size in SIZES.items():
        for work, build in {"load .h5": _load, "save": _save, "export .keras": _export}.items():
            yield Case(f"{work}, {name}", functools.partial(build, size), compared=None)
    yield Case("jaxrnn --help", _help, compared=None)
    for work, build in {"jaxrnn inspect": _inspect, "jaxrnn convert": _convert}.items():
        yield Case(f"{work}, 1 MB", functools.partial(build, SIZES["1 MB"]), compared=None)


@functools.cache
def keras_file(size: Size) -> Path:
    """Embedding, LSTMs and a small head, as Keras 2 saves them."""
    vocabulary, width, depth = size
    lstm = {"units": width, "activation": "tanh", "recurrent_activation": "sigmoid"}
    gates = {"kernel": (width, 4 * width), "recurrent_kernel": (width, 4 * width)}
    table = {"input_dim": vocabulary, "output_dim": width}
    layers: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
        ("Embedding", table, {"embeddings": (vocabulary, width)}),
        *[("LSTM", lstm | {"return_sequences": True}, gates | {"bias": (4 * width,)})] * depth,
        ("Dense", {"units": 8, "activation": "linear"}, {"kernel": (width, 8), "bias": (8,)}),
    ]
    names = [f"layer_{position}" for position in range(len(layers))]
    entries = [
        {"class_name": cls, "config": {"name": name, **options}}
        for name, (cls, options, _) in zip(names, layers, strict=True)
    ]
    tokens = {"name": "tokens", "batch_input_shape": [None, None], "dtype": "int32"}
    entries.insert(0, {"class_name": "InputLayer", "config": tokens})
    path, rng = Path(tempfile.mkdtemp()) / "model.h5", np.random.default_rng(0)
    atexit.register(shutil.rmtree, path.parent)
    with h5py.File(path, "w") as file:
        config = {"class_name": "Sequential", "config": {"name": "model", "layers": entries}}
        file.attrs.update(keras_version="2.15.0", model_config=json.dumps(config))
        root = file.create_group("model_weights")
        root.attrs.update(keras_version="2.15.0", layer_names=names)
        for name, (*_, shapes) in zip(names, layers, strict=True):
            root.create_group(name).attrs["weight_names"] = [f"{name}/{w}:0" for w in shapes]
            for weight, shape in shapes.items():
                root[f"{name}/{name}/{weight}:0"] = rng.standard_normal(shape, "f4") / width**0.5
    return path


def _loaders(size: Size) -> dict[str, Callable[[], Any]]:
    import keras

    import interop

    path = keras_file(size)
    return {
        "jaxrnn": lambda: interop.load(path),
        "Keras 3": lambda: keras.models.load_model(path, compile=False),
    }


def _load(size: Size) -> Candidates:
    return {name: Candidate(load) for name, load in _loaders(size).items()}


def _save(size: Size) -> Candidates:
    import jaxrnn

    ours, theirs = (load() for load in _loaders(size).values())
    return {
        "jaxrnn": Candidate(
            lambda: jaxrnn.save(ours, keras_file(size).with_suffix(".safetensors"))
        ),
        "Keras 3": Candidate(lambda: theirs.save(keras_file(size).with_suffix(".keras"))),
    }


def _export(size: Size) -> Candidates:
    """An export builds the Keras model, saves it, opens it again and runs both sides."""
    import keras

    import interop

    ours, theirs = (load() for load in _loaders(size).values())
    path = keras_file(size).with_suffix(".keras")

    def save_open_and_run() -> Any:
        theirs.save(path)
        return keras.models.load_model(path)(np.ones((3, 7)))

    return {
        "jaxrnn": Candidate(lambda: interop.export(ours, path)),
        "Keras 3 save, load, call": Candidate(save_open_and_run),
    }


def python(*arguments: Any) -> Candidate:
    command = [sys.executable, *map(str, arguments)]
    return Candidate(lambda: subprocess.run(command, check=True, capture_output=True).stdout)


def _help() -> Candidates:
    return {"jaxrnn": python("-m", "interop.cli", "--help"), "bare Python": python("-c", "")}


def _in_keras(size: Size, then: str) -> Candidate:
    return python(
        "-c", f"import keras, sys; keras.models.load_model(sys.argv[1]).{then}", keras_file(size)
    )


def _inspect(size: Size) -> Candidates:
    ours = python("-m", "interop.cli", "inspect", keras_file(size))
    return {"jaxrnn": ours, "Keras 3 summary": _in_keras(size, "summary()")}


def _convert(size: Size) -> Candidates:
    command = (
        "-m",
        "interop.cli",
        "convert",
        keras_file(size),
        keras_file(size).with_suffix(".safetensors"),
    )
    return {
        "jaxrnn": python(*command, "--force"),
        "--no-verify": python(*command, "--force", "--no-verify"),
        "Keras 3 load, save": _in_keras(size, "save(sys.argv[1] + '.keras')"),
    }
