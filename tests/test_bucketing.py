import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrnn import bucket_by_length

LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=25)


@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 5), st.integers(1, 4), st.none() | st.integers(0, 9))
def test_each_example_comes_once_in_a_few_shapes(lengths, batch_size, num_buckets, seed):
    examples = [
        {"source": np.full((n, 2), i, "f"), "target": list(range(i % 4)), "label": i % 2 == 0}
        for i, n in enumerate(lengths)
    ]
    options = {"batch_size": batch_size, "num_buckets": num_buckets}
    options["pad_value"] = {"source": np.nan, "target": -1, "label": False}
    batches, shapes = list(bucket_by_length(examples, seed=seed, **options)), set()
    for data, sizes, indices in batches:
        shapes.add((data["source"].shape, data["target"].shape))
        assert data["source"].dtype == np.float32
        assert sizes["label"].tolist() == (indices >= 0).tolist()
        for row, index in enumerate(indices):
            own = examples[index] if index >= 0 else {"source": [], "target": [], "label": False}
            assert data["label"][row] == own["label"]
            for name in ("source", "target"):
                valid, padding = np.split(data[name][row], [sizes[name][row]])
                assert valid.tolist() == np.array(own[name]).tolist()
                np.testing.assert_array_equal(padding, options["pad_value"][name])
    assert sorted(i for batch in batches for i in batch.indices if i >= 0) == [*range(len(lengths))]
    assert len(shapes) <= num_buckets
    next_epoch = bucket_by_length(examples, seed=99, **options)
    assert shapes == {(b.data["source"].shape, b.data["target"].shape) for b in next_epoch}


@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 4))
def test_no_other_bounds_pad_less(lengths, num_buckets):
    examples = [([1] * n, np.ones(99)) for n in lengths]
    batches = bucket_by_length(examples, batch_size=1, num_buckets=num_buckets)
    best = min(
        sum(min(bound for bound in (*bounds, max(lengths)) if bound >= n) for n in lengths)
        for bounds in itertools.combinations(range(13), num_buckets - 1)
    )
    assert sum(batch.data[0].size for batch in batches) == best


def test_the_seed_decides_the_order():
    def order(seed):
        batches = bucket_by_length([[1] * (n // 8) for n in range(32)], batch_size=4, seed=seed)
        return [batch.indices.tolist() for batch in batches]

    assert order(None) == np.arange(32).reshape(8, 4).tolist()
    assert order(0) == order(0) != order(1)
    assert sorted(map(sorted, order(0))) != order(None)
    assert [rows[0] // 8 for rows in order(0)] != [0, 0, 1, 1, 2, 2, 3, 3]


def test_no_examples_give_no_batches():
    assert not list(bucket_by_length([], batch_size=2))


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([[1], ([1], [2])], {}, "Example 1 has the structure"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, "Only the first axis"),
        (["text"], {}, "Encode them"),
        ([[1]], {"pad_value": 0.5}, "does not fit"),
        ([[1]], {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_input_is_named(examples, options, message):
    with pytest.raises(ValueError, match=message):
        bucket_by_length(examples, **{"batch_size": 2} | options)
