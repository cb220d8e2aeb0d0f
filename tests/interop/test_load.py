"""`interop.load` on files that are bad, odd or hostile. Needs no TensorFlow."""

import gzip
import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace

import h5py
import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import interop
import jaxrnn
from interop._description import ACTIVATIONS
from interop._extras import require
from interop._graph import Node, Operation, Ref
from interop._load import read
from tests.interop.h5_files import write_layers

RNG = np.random.default_rng(0)
KERNEL, RECURRENT, BIAS = (RNG.normal(size=size).astype("f4") for size in ((3, 5), (5, 5), 5))
WEIGHTS = {"kernel:0": KERNEL, "recurrent_kernel:0": RECURRENT, "bias:0": BIAS}
RNN = {"class_name": "SimpleRNN", "config": {"name": "rnn", "units": 5, "activation": "tanh"}}
CONFIG = {"class_name": "Sequential", "config": {"name": "model", "layers": [RNN]}}


def write_h5(path, config=CONFIG, weights=WEIGHTS):
    return write_layers(path, {"rnn": weights}, config, keras_version="2.15.0")


def write_archive(path, folder=""):
    with h5py.File(path.with_name("weights"), "w") as file:
        file.update({f"layers/simple_rnn/cell/vars/{i}": w for i, w in enumerate(WEIGHTS.values())})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{folder}metadata.json", json.dumps({"keras_version": "3.9.0"}))
        archive.writestr(f"{folder}config.json", json.dumps(CONFIG))
        archive.write(path.with_name("weights"), f"{folder}model.weights.h5")
    return path


def write_native(path):
    jaxrnn.save(interop.load(write_h5(path.with_name("source"))), path)
    return path


WRITERS = [write_h5, write_archive, write_native]


@pytest.mark.parametrize("write", [*WRITERS, lambda path: write_archive(path, "zipped again/")])
def test_the_format_is_told_from_the_content(write, tmp_path):
    model = interop.load(str(write(tmp_path / "mon modèle [1].onnx")))
    x, h = RNG.normal(size=(2, 4, 3)).astype("f4"), np.zeros((2, 5))
    for step in range(4):
        h = np.tanh(x[:, step] @ KERNEL + h @ RECURRENT + BIAS)
    np.testing.assert_allclose(model(x), h, atol=1e-5)


def test_a_saved_layer_loads_as_a_model_with_that_layer(tmp_path):
    layer = jaxrnn.RNN(jaxrnn.GRUCell(3, 5, rngs=nnx.Rngs(0)), reverse=True)
    jaxrnn.save(layer, tmp_path / "layer.safetensors")
    (loaded,) = interop.load(tmp_path / "layer.safetensors").layers.values()
    np.testing.assert_array_equal(loaded.cell.kernel[...], layer.cell.kernel[...])
    assert loaded.reverse


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\xef\xbb\xbf" + json.dumps(CONFIG).encode(), "architecture="),
        (gzip.compress(b"anything", mtime=0), "compressed"),
        (pickle.dumps({"a": 1}), "pickle"),
        (b"time,value\n1,2\n", "whatever its name says"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mislabelled_file_gets_one_clear_message(content, message, tmp_path):
    (tmp_path / "model.h5").write_bytes(content)
    with pytest.raises(interop.InteropError, match=message):
        interop.load(tmp_path / "model.h5")


def test_missing_and_foreign_paths(tmp_path):
    with pytest.raises(interop.InteropError, match="does not exist"):
        interop.load(tmp_path / "absent.h5")
    with pytest.raises(interop.InteropError, match="holds no SavedModel"):
        interop.load(tmp_path)
    with pytest.raises(interop.InteropError, match=r"absent\.json does not exist"):
        interop.load(write_h5(tmp_path / "m.h5"), architecture=tmp_path / "absent.json")
    with pytest.raises(interop.InteropError, match="must be the path of a file"):
        interop.load(tmp_path / "m.h5", architecture=json.dumps(CONFIG))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = KERNEL
    with pytest.raises(interop.InteropError, match="holds no Keras weights"):
        interop.load(tmp_path / "data.h5")


def test_a_model_without_recurrent_layers_is_refused(tmp_path):
    dense = {"class_name": "Dense", "config": {"name": "rnn", "units": 5, "activation": "relu"}}
    config = {"class_name": "Sequential", "config": [dense]}
    path = write_h5(tmp_path / "m.h5", config, {"kernel:0": KERNEL, "bias:0": BIAS})
    with pytest.raises(interop.UnsupportedError, match="has no LSTM, GRU or simple RNN"):
        interop.load(path)


@pytest.mark.parametrize("write", WRITERS)
def test_a_truncated_file_is_called_that(write, tmp_path):
    whole = write(path := tmp_path / "model").read_bytes()
    for length in (60, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(interop.InteropError, match="truncated"):
            interop.load(path)


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


@settings(max_examples=40)
@given(
    place=st.sampled_from(list(_places(CONFIG))[1:]),
    value=st.sampled_from([None, -1, 2.5, "", "RNN", "Functional", [], [[]], {}, {"config": 1}]),
)
def test_an_altered_architecture_loads_or_is_refused_clearly(place, value, tmp_path_factory):
    parent = config = json.loads(json.dumps(CONFIG))
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    try:
        found = read(write_h5(tmp_path_factory.getbasetemp() / "altered.h5", config))
    except interop.InteropError:
        return
    np.testing.assert_array_equal(next(iter(found.layers.values())).cell.kernel, KERNEL)


@pytest.mark.parametrize("trick", ["external link", "soft link", "storage", "virtual"])
def test_nothing_outside_an_hdf5_file_is_read(trick, tmp_path):
    other = write_h5(tmp_path / "other.h5")
    BIAS.tofile(tmp_path / "raw")
    key = "model_weights/rnn/bias:0"
    with h5py.File(write_h5(tmp_path / "model.h5"), "r+") as file:
        del file[key]
        if trick == "external link":
            file[key] = h5py.ExternalLink(other, key)
        elif trick == "soft link":
            file["way out"] = h5py.ExternalLink(other, "/")
            file[key] = h5py.SoftLink(f"/way out/{key}")
        elif trick == "storage":
            file.create_dataset(key, (5,), "f4", external=[(tmp_path / "raw", 0, 20)])
        else:
            layout = h5py.VirtualLayout((5,), "f4")
            layout[:] = h5py.VirtualSource(other, key, (5,))
            file.create_virtual_dataset(key, layout)
    with pytest.raises(interop.InteropError, match=r"never (followed|opened)"):
        interop.load(tmp_path / "model.h5")


@pytest.mark.parametrize(("size", "message"), [(2**40, "the limit is"), (2**29, "incomplete")])
def test_declared_sizes_are_refused_before_memory_is_taken(size, message, tmp_path):
    with h5py.File(write_h5(tmp_path / "model.h5"), "r+") as file:
        file.create_dataset("model_weights/huge", (size,), "f4", chunks=(1024,))
    tracemalloc.start()
    try:
        with pytest.raises(interop.InteropError, match=message):
            read(tmp_path / "model.h5")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", WRITERS)
def test_the_size_limit_can_be_set(write, tmp_path, monkeypatch):
    path = write(tmp_path / "model")
    monkeypatch.setenv("JAXRNN_MAX_BYTES", "100")
    with pytest.raises(interop.InteropError, match="the limit is 100"):
        interop.load(path)


def test_deep_nesting_is_refused(tmp_path):
    config = CONFIG
    for _ in range(40):
        config = {"class_name": "Sequential", "config": {"layers": [config]}}
    with pytest.raises(interop.InteropError, match="nests more than 32"):
        interop.load(write_h5(tmp_path / "model.h5", config))


def test_float64_weights_are_not_narrowed_silently(tmp_path):
    wide = {name: array.astype(">f8") for name, array in WEIGHTS.items()}
    assert "float64" in interop.load(write_h5(tmp_path / "model.h5", weights=wide)).notes[0]


def test_readers_know_the_activations_that_jaxrnn_has():
    assert set(ACTIVATIONS) == set(jaxrnn.activations.NAMES)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(interop.MissingExtraError, match=r"Reading it needs.*\.\[tf\]"):
        require("tensorflow", "Reading it")


def test_reading_imports_neither_jax_nor_tensorflow(tmp_path):
    program = (
        "import sys, interop._load\n"
        "assert interop._load.read(sys.argv[1]).layers\n"
        "assert not {'jax', 'ml_dtypes', 'tensorflow', 'keras', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, write_h5(tmp_path / "m.h5")], check=True)


def test_a_vocabulary_in_the_archive_is_mentioned(tmp_path):
    with zipfile.ZipFile(write_archive(tmp_path / "model.keras"), "a") as archive:
        archive.writestr("assets/layers/text/vocabulary.txt", "the")
    assert "vocabulary.txt" in read(tmp_path / "model.keras").notes[0]


def test_a_saved_model_can_name_only_array_functions(tmp_path):
    description = read(write_h5(tmp_path / "model.h5"))
    options = {"function": "save", "operands": [str(tmp_path / "written"), None], "keywords": {}}
    node = Node(Operation(name="trap", kind="function", options=options), (Ref(0),))
    description.graph = replace(description.graph, nodes=(*description.graph.nodes, node))
    jaxrnn.save(interop.Model(description), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="unknown function 'save'"):
        interop.load(tmp_path / "model.safetensors")(np.ones((2, 4, 3)))
    assert not list(tmp_path.glob("written*"))


def test_bfloat16_weights_keep_their_type(tmp_path):
    narrow = {name: array.astype(jax.numpy.bfloat16) for name, array in WEIGHTS.items()}
    stored = {name: array.view("V2") for name, array in narrow.items()}
    kernel = interop.load(write_h5(tmp_path / "model.h5", weights=stored)).layers["rnn"].cell.kernel
    assert kernel.dtype == jax.numpy.bfloat16
    assert (kernel[...] == narrow["kernel:0"]).all()
