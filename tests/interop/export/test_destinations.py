"""Choosing the format, and leaving the destination alone when anything fails."""

import numpy as np
import pytest

import interop
import jaxrnn
from tests.interop.export.modules import assert_close, gru, outputs_of, randomised


def test_a_plain_safetensors_file_is_jaxrnns_own(tmp_path):
    module = randomised(gru())
    report = interop.export(module, tmp_path / "model.safetensors")
    assert report.format == "jaxrnn"
    assert_close(outputs_of(jaxrnn.load(report.path)), outputs_of(module))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.onnx", {}, "cannot be told from its suffix"),
        ("model.weights.h5", {}, "weights alone"),
        ("model.h5", {"format": "keras3"}, "end in .keras"),
        ("model.h5", {"format": "caffe"}, "Choose from"),
        ("missing/model.keras", {}, "no folder"),
        ("run[1].ckpt", {}, "pattern"),
        ("work", {}, "holds more than"),
        ("work/notes", {}, "is a file"),
        ("old.safetensors", {"overwrite": False}, "exists"),
        ("old.ckpt", {"overwrite": False}, "old.ckpt.index exists"),
    ],
)
def test_a_bad_destination_is_refused_and_nothing_is_touched(name, options, message, tmp_path):
    (tmp_path / "work").mkdir()
    files = [tmp_path / name for name in ("work/notes", "old.safetensors", "old.ckpt.index")]
    for file in files:
        file.write_text("mine")
    with pytest.raises(interop.InteropError, match=message):
        interop.export(gru(), tmp_path / name, **options)
    assert {file.read_text() for file in files} == {"mine"}
    assert len(list(tmp_path.rglob("*"))) == 4


def test_a_file_that_gives_other_outputs_never_replaces_the_old_one(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(interop._gates.GATE_ORDERS["cudnn"], "gru", "zrn")
    (path := tmp_path / "model.pt").write_text("mine")
    with pytest.raises(interop.UnsupportedError, match="differ by"):
        interop.export(randomised(gru()), path)
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("wrong", ["model.h5", {"kernel": np.zeros(3)}])
def test_only_modules_are_exported(wrong, tmp_path):
    with pytest.raises(interop.InteropError, match=r"nnx\.Module"):
        interop.export(wrong, tmp_path / "model.keras")
