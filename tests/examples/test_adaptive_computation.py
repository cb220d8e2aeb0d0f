from tests.examples.programs import program


def test_it_learns_parity():
    assert program("adaptive_computation").main(["--steps=200"]) == 1
