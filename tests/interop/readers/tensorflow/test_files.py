"""The ways to name a TensorFlow model, and what damaged or oversized files get."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interop._errors import InteropError
from interop._hints import Hints
from interop._limits import LIMIT_VARIABLE
from interop._load import read
from tests.interop.readers.tensorflow._writing import cells, dynamic, tf, v1, write

DATA = "model.data-00000-of-00001"
BUILD = dynamic(lambda: cells.BasicLSTMCell(6))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for form in ("checkpoint", "saved_model", "frozen"):
        (root / form).mkdir()
        written = write(root / form, BUILD, form=form)
    return root, written.variables["rnn/basic_lstm_cell/kernel"]


@pytest.fixture
def root(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "modèles [1] *")


def assert_reads(path, originals, **hints):
    cell = read(path, Hints(**hints)).layers["rnn"].cell
    np.testing.assert_array_equal(cell.kernel[:, :6], originals[1][:4, :6])


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"checkpoint/{name}"
            for name in ("", "model", "model.index", "model.meta", DATA, "checkpoint")
        ),
        *(f"saved_model/model/{name}" for name in ("", "saved_model.pb", "variables")),
        "saved_model/model/variables/variables.index",
        "frozen/model",
    ],
)
def test_any_name_for_a_model(root, originals, name):
    assert_reads(root / name, originals)


def test_a_folder_of_several_checkpoints(root, originals):
    folder = root / "checkpoint"
    (folder / "earlier.index").write_bytes(b"not read")
    (folder / "checkpoint").write_bytes(
        b'\xef\xbb\xbfmodel_checkpoint_path: "C:\\\\runs\\\\model"\r\n'
    )
    assert_reads(folder, originals)
    (folder / "checkpoint").unlink()
    with pytest.raises(InteropError, match=r"\['earlier', 'model'\]"):
        read(folder)


def test_text_graphs(root, originals):
    frozen = v1.GraphDef.FromString((root / "frozen/model").read_bytes())
    (root / "frozen.pbtxt").write_text(str(frozen), "utf-8-sig", newline="\r\n")
    assert_reads(root / "frozen.pbtxt", originals)
    meta = root / "checkpoint/model.meta"
    (root / "graph.pbtxt").write_text(str(v1.MetaGraphDef.FromString(meta.read_bytes()).graph_def))
    meta.unlink()
    assert_reads(root / "checkpoint", originals, architecture=root / "graph.pbtxt")
    with pytest.raises(InteropError, match="Load the checkpoint that belongs to it"):
        read(root / "graph.pbtxt")


def test_the_single_file_format(tmp_path, originals):
    written = write(tmp_path, BUILD, write_version=v1.train.SaverDef.V1)
    assert_reads(written.path, originals)
    assert_reads(tmp_path, originals)


def test_the_graph_of_another_model(root, tmp_path):
    write(tmp_path, dynamic(lambda: cells.BasicLSTMCell(2)))
    with pytest.raises(InteropError, match="Use the graph that was saved with this checkpoint"):
        read(root / "checkpoint", Hints(architecture=tmp_path / "model.meta"))


def test_a_checkpoint_that_lacks_a_variable(tmp_path):
    kept = []

    def build(feeds):
        result = BUILD(feeds)
        kept.append(v1.global_variables()[0])
        return result

    with pytest.raises(InteropError, match=r"lacks its variables \['rnn/basic_lstm_cell/bias'\]"):
        read(write(tmp_path, build, var_list=kept).path)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def point(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


def second_shard_only(path):
    path.rename(path.with_name("model.data-00001-of-00002"))


@pytest.mark.parametrize(
    ("model", "part", "damage", "message"),
    [
        ("checkpoint", DATA, lambda path: path.unlink(), f"lacks {DATA}"),
        ("checkpoint", DATA, second_shard_only, "lacks model.data-00000-of-00002"),
        ("checkpoint", "model.index", lambda path: path.unlink(), "lacks model.index"),
        ("checkpoint", DATA, halve, "truncated"),
        ("checkpoint", DATA, lambda path: path.write_bytes(b""), "truncated"),
        ("checkpoint", DATA, point, "Git LFS"),
        ("checkpoint", "model.index", halve, "truncated"),
        ("checkpoint", "model.meta", halve, "truncated"),
        ("checkpoint", "model.meta", point, "Git LFS"),
        ("saved_model/model", "saved_model.pb", halve, "truncated"),
        ("saved_model/model", "variables", shutil.rmtree, "lacks variables.index"),
        ("frozen/model", "", halve, "truncated|not a complete"),
    ],
)
def test_damage(root, model, part, damage, message):
    damage(root / model / part)
    with pytest.raises(InteropError, match=message):
        read(root / model)


@settings(max_examples=40)
@given(data=st.data())
def test_a_mangled_graph_loads_or_gets_a_clear_error(originals, data):
    graph = v1.GraphDef.FromString((originals[0] / "frozen/model").read_bytes())
    node = data.draw(st.sampled_from([node for node in graph.node if "cell" in node.name]))
    change = data.draw(st.sampled_from(["input", "attr", "op", "cycle"]))
    if change == "cycle":
        node.input[:1] = [graph.node[-1].name]
    elif change == "op":
        node.op = data.draw(st.sampled_from(["Merge", "Split", "While", "MatMul", "Unknown"]))
    else:
        node.ClearField(change)
    (path := originals[0] / "mangled.pb").write_bytes(graph.SerializeToString())
    try:
        assert list(read(path).layers) == ["rnn"]
    except InteropError as error:
        assert "mangled.pb" in str(error)


def test_sizes_past_the_limit(root, monkeypatch):
    graph = v1.GraphDef.FromString((root / "frozen/model").read_bytes())
    huge = tf.make_tensor_proto(1.0, shape=[1 << 20, 1 << 20])
    next(n for n in graph.node if n.name.endswith("kernel")).attr["value"].tensor.CopyFrom(huge)
    (root / "huge.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(InteropError, match="the limit is"):
        read(root / "huge.pb")
    (root / "checkpoint/model.meta").unlink()
    monkeypatch.setenv(LIMIT_VARIABLE, "500")
    with pytest.raises(InteropError, match="declares 1,056 bytes"):
        read(root / "checkpoint")


def test_a_function_that_calls_itself(tmp_path):
    graph = v1.GraphDef()
    function = graph.library.function.add()
    function.signature.name = "again"
    for nodes in (graph.node, function.node_def):
        nodes.add(name="call", op="again")
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(InteropError, match="nested calls"):
        read(tmp_path / "graph.pb")


def test_without_the_extra(root):
    script = """
import sys
sys.modules.update(tensorflow=None, torch=None, onnx=None)
from interop._errors import MissingExtraError
from interop._load import read
for path in sys.argv[1:]:
    try:
        read(path)
    except MissingExtraError as error:
        print(str(error).split()[-1])
"""
    paths = [root / name for name in ("checkpoint", "saved_model/model", "frozen/model")]
    printed = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    assert printed.split() == ["'.[tf]'"] * 3
