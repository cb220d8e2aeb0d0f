"""The `jaxrnn` command."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

import interop
import jaxrnn
from interop.cli import main
from tests.interop.h5_files import write_layers

INPUTS = np.random.default_rng(0).standard_normal((2, 4, 3)).astype("f4")
NAME = "[red]rnn\x1b[2J"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A Keras 2 model with and without its architecture, written without TensorFlow."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    shapes = {"kernel": (3, 15), "recurrent_kernel": (5, 15), "bias": (15,)}
    options = {"name": "gru", "units": 5, "trainable": False, "batch_input_shape": [None, None, 3]}
    options |= {"activation": "tanh", "recurrent_activation": "hard_sigmoid"}
    config = {"class_name": "Sequential", "config": [{"class_name": "GRU", "config": options}]}
    for path, name, own in (("vieux modèle.h5", "gru", config), ("weights.h5", NAME, None)):
        weights = {f"{name}/{w}:0": rng.normal(0, 0.5, s).astype("f4") for w, s in shapes.items()}
        write_layers(path, {name: weights}, own, keras_version="2.1.4", backend="tensorflow")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def without_tensorflow(monkeypatch):
    for package in ("tensorflow", "tf_keras", "keras"):
        monkeypatch.setitem(sys.modules, package, None)


def test_help_and_inspect_import_neither_jax_nor_tensorflow():
    program = """
import sys
from interop.cli import main
for arguments in (["--help"], ["--version"], ["inspect", "vieux modèle.h5"]):
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == 0
assert not {"jax", "tensorflow", "torch"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", program], capture_output=True, check=True
    )
    assert b"Exit codes" in done.stdout and b"gate_fn=hard_sigmoid_keras2" in done.stdout
    assert f"jaxrnn {version('jaxrnn')}".encode() in done.stdout


def test_inspect_lists_what_is_not_recorded_and_prints_names_as_text(run):
    code, out, _ = run("inspect", "weights.h5", "--set", "activation=relu")
    assert code == 0 and "[red]rnn\\x1b[2J" in out and "\x1b" not in out
    assert "activation_fn=relu" in out and "--assume-defaults" in out
    summary = json.loads(run("inspect", "weights.h5", "--json")[1])
    (layer,) = summary["layers"]
    assert (layer["name"], layer["parameters"], layer["cells"][0]["kind"]) == (NAME, 135, "GRU")
    assert "recurrent_activation" in {one["option"] for one in summary["assumptions"]}


def test_without_tensorflow_convert_works_and_says_that_it_did_not_verify(run, without_tensorflow):
    code, out, err = run("convert", "vieux modèle.h5", "new.safetensors")
    assert code == 0 and out.splitlines()[-1].startswith("NOT verified") and ".[tf]" in out
    assert "Running" not in err and "difference" not in out
    out = run("inspect", "new.safetensors")[1]
    assert out.startswith("Format: jaxrnn, converted from Keras") and "frozen" in out
    expected = interop.load("vieux modèle.h5")(INPUTS)
    np.testing.assert_array_equal(interop.load("new.safetensors")(INPUTS), expected)
    for arguments in (("verify", "vieux modèle.h5"), ("convert", "vieux modèle.h5", "new.keras")):
        code, _, err = run(*arguments)
        assert code == 4 and "pip install '.[tf]'" in err


def test_convert_verifies_and_prints_nothing_of_tensorflows_own():
    pytest.importorskip("tf_keras")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-m", "interop.cli", "convert", "vieux modèle.h5", "new.keras"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "Verified" in done.stdout and "Wrote new.keras (Keras 3)" in done.stdout
    assert all(line.endswith(" ...") for line in done.stderr.splitlines()), done.stderr


def test_a_mismatch_exits_with_1_and_writes_nothing(run, monkeypatch):
    pytest.importorskip("tf_keras")
    assert run("convert", "vieux modèle.h5", "good.safetensors", "--layer", "gru")[0] == 0
    monkeypatch.setitem(interop._gates.GATE_ORDERS["keras"], "gru", "rzn")
    code, out, err = run("convert", "vieux modèle.h5", "bad.safetensors")
    assert code == 1 and "WRONG" in out and "nothing was written" in err
    assert not Path("bad.safetensors").exists()
    assert run("convert", "vieux modèle.h5", "bad.safetensors", "--no-verify")[0] == 0
    monkeypatch.setitem(interop._gates.GATE_ORDERS["keras"], "gru", "zrn")
    assert run("verify", "vieux modèle.h5", "good.safetensors")[0] == 0
    code, out, _ = run("verify", "vieux modèle.h5", "bad.safetensors", "--json")
    assert code == 1 and json.loads(out)["ok"] is False


def test_only_force_replaces_a_file(run):
    Path("new.safetensors").write_text("mine")
    arguments = "convert", "weights.h5", "new.safetensors", "--assume-defaults", "--no-verify"
    code, _, err = run(*arguments)
    assert code == 3 and "--force" in err and Path("new.safetensors").read_text() == "mine"
    code, out, _ = run(*arguments, "--force")
    assert code == 0 and "recurrent_activation='hard_sigmoid'" in out
    assert list(interop.load("new.safetensors").layers) == [NAME]
    assert "To convert it" not in run("inspect", "new.safetensors")[1]


@pytest.mark.parametrize(
    ("arguments", "expected", "message"),
    [
        (["inspect", "missing.h5"], 3, "does not exist"),
        (["convert", "missing.h5", "new.safetensors"], 3, "does not exist"),
        (["inspect", "weights.h5", "--set", "relu"], 2, "NAME=VALUE"),
        (["convert", "weights.h5"], 2, "Missing argument"),
        (["convert", "weights.h5", "new.safetensors"], 3, "--assume-defaults"),
        (["convert", "weights.h5", "new.onnx"], 3, "suffix"),
        (["convert", "weights.h5", "weights.h5", "--force"], 3, "is the source"),
        (["convert", "vieux modèle.h5", "a.pt", "--no-verify", "--layer", "x"], 3, "['gru']"),
    ],
)
def test_a_users_error_is_one_message_and_writes_nothing(run, arguments, expected, message):
    code, out, err = run(*arguments)
    assert (code, out) == (expected, "") and message in err
    assert "Running" not in err
    assert len(list(Path().iterdir())) == 2


def test_a_remedy_is_an_option_that_can_be_typed(run):
    with h5py.File("vieux modèle.h5", "r+") as file:
        (layer,) = json.loads(file.attrs["model_config"])["config"]
        first = {"name": "x", "batch_input_shape": [None, None, 3]}
        entries = [
            {"class_name": "InputLayer", "config": first, "inbound_nodes": []},
            layer | {"inbound_nodes": [[["x", 0, 0]]]},
        ]
        config = {"layers": entries, "input_layers": ["x", 0, 0], "output_layers": ["gru", 0, 0]}
        file.attrs["model_config"] = json.dumps({"class_name": "Mine", "config": config})
    out = run("convert", "vieux modèle.h5", "new.safetensors", "--no-verify")[1]
    assert "pass --set overrides_call=False" in out


def test_a_loaded_model_runs_in_the_tuned_engine():
    choices = jaxrnn.which_engine(interop.load("vieux modèle.h5"), np.ones((7, 13, 3), "f4"))
    assert {choice.engine for choice in choices} == {"scan"}
