import pytest

from tests.examples.programs import program


def test_it_trains_decodes_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "alignments.png"
    program("rewrite_dates").main(["--steps=2", "--buckets=1", "--held-back=4", f"--plot={plot}"])
    assert "of 4 held-back dates are exact" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
