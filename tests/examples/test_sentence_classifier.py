import re

import numpy as np
import pytest

from tests.examples.programs import program

classifier = program("sentence_classifier")


def make_lines(count):
    """Both labels have the same words: only their order tells them apart."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        label = generator.integers(2)
        before, after = (generator.choice([*"abcdefgh"], n) for n in generator.permutation(4)[:2])
        yield " ".join([*before, ("good not", "not good")[label], *after]) + f"\t{label}"


LINES = list(make_lines(80))


def read(tmp_path, text):
    (tmp_path / "data").write_bytes(text.encode())
    examples = classifier.read_files([tmp_path / "data"], "utf-8")
    return [(example.words, example.label) for example in examples]


def test_it_learns_word_order(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(classifier.main.__globals__, "BUCKETS", 1)  # Each shape is compiled.
    (tmp_path / "data").write_text("\n".join(make_lines(800)))
    classifier.main([str(tmp_path / "data"), "--epochs=6"])
    assert float(re.search(r"Held-back accuracy: (\S+)%", capsys.readouterr().out)[1]) >= 95


def test_no_sentence_is_on_both_sides(tmp_path):
    (tmp_path / "data").write_text("\n".join(LINES * 2))
    examples = classifier.read_files([tmp_path / "data"], "utf-8")
    kept, held = ({e.words for e in part} for part in classifier.hold_back(examples, one_in=5))
    assert not kept & held
    assert len(held) == -(-len(kept | held) // 5)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "Text\tLabel\n\n" + "\t\t\n\t\n".join(LINES),
        "\n".join('"' + line.upper().replace("\t", '"\t"') + '"' for line in LINES),
        "\n".join(line.replace(" ", "\x85", 1) + ".0 " for line in LINES),
    ],
    ids=["windows", "classic-mac", "header-and-empty-cells", "quoted", "next-line-and-decimals"],
)
def test_files_as_people_save_them_read_the_same(tmp_path, text):
    expected = [(tuple(line[:-2].split()), line[-1]) for line in LINES]
    assert read(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*LINES[:2], "no tab,1", *LINES], "line 3: expected a text, a tab and a label"),
        ([*LINES, "7\tthree columns\t1"], r"line 81: .*found 3"),
        ([*LINES, "a slip\tl"], "line 81: the label 'l' occurs only once"),
        (LINES[:10], "at least 50 sentences"),
        ([line[:-1] + "0" for line in LINES], "two labels"),
        ([], "Found 0"),
    ],
)
def test_a_faulty_file_gets_a_message(tmp_path, lines, message):
    with pytest.raises(SystemExit, match=message):
        read(tmp_path, "\n".join(lines))
