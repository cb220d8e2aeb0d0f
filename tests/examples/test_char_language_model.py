import importlib.util
import re
import unicodedata

import numpy as np
import pytest

from tests.examples.programs import program

demo = program("char_language_model")

# Each word's last letter follows only from its first, so a model without memory cannot do well.
WORDS = ("axxb ", "cxxd ", "\x1bxxé\n")
TEXT = "".join(np.random.default_rng(0).choice(WORDS, 600)).rstrip()


def test_it_learns_samples_and_exports(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    demo.main([str(tmp_path / "text"), "--steps=120", "--width=16"])
    printed = capsys.readouterr().out
    loss = float(re.search(r"Validation loss: (\S+) nats", printed)[1])
    assert np.log(3) / 5 - 0.02 < loss < np.log(3) / 5 + 0.1  # The entropy of the text.
    assert len(re.findall("axxb|cxxd", printed)) > 20
    assert "\x1b" not in printed
    if importlib.util.find_spec("tensorflow"):
        assert float(re.search(r"difference from TensorFlow \S+ (\S+)\.\n", printed)[1]) < 1e-5
    else:
        assert "TensorFlow is not installed" in printed


def test_each_row_of_a_window_continues_the_window_before():
    windows = demo.windows(np.arange(10_000))
    assert windows.shape == (4, 32, 65)
    np.testing.assert_array_equal(windows[1:, :, 0], windows[:-1, :, -1])
    assert (np.diff(windows) == 1).all()
    assert len(np.unique(windows[..., 1:])) == windows[..., 1:].size


def test_the_default_text_is_long_enough():
    assert len(demo.read_text(None, "utf-8")) > 100_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_marks_line_ends_and_decomposed_accents_make_no_difference(tmp_path, encoding):
    marked = "utf-8-sig" if encoding == "utf-8" else encoding
    untidy = unicodedata.normalize("NFD", TEXT).replace("\n", " \n") + "\n\n"
    (tmp_path / "text").write_text(untidy, marked, newline="\r\n")
    assert demo.read_text(tmp_path / "text", encoding) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "too short"),
        (b"brief", "too short: it has 5 characters"),
        (TEXT.encode("cp1252"), "--encoding cp1252"),
        (("plain" * 1000).encode("utf-16-le"), "zero bytes.*--encoding"),
    ],
    ids=["missing", "empty", "short", "cp1252", "utf-16"],
)
def test_an_unusable_file_gets_a_message(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        demo.main([str(tmp_path / "text")])
