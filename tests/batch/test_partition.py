import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_lite.batch import Batch, Ragged
from verl_lite.batch.partition import balance, micro_batches, pad_to_count


def batch_of(lengths, n=1, prompt=1):
    return Batch(
        {
            "prefix": np.arange(len(lengths)) // n,
            "prompt_ids": Ragged.from_rows([[0] * prompt] * len(lengths), np.int32),
            "response_ids": Ragged.from_rows([[row] * length for row, length in enumerate(lengths)], np.int32),
        }
    )


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=40),
    st.integers(1, 8),
    st.integers(1, 9),
    st.tuples(st.integers(1, 6), st.none()) | st.tuples(st.none(), st.integers(50, 200)),
)
def test_every_row_runs_once_within_the_limit_and_ranks_run_equally_many_micro_batches(lengths, n, ranks, limits):
    batch = batch_of(lengths, n, prompt=10)
    dealt = balance(batch, ranks)
    shares = [batch.take(rows) for rows in dealt]
    assert Batch.reassemble(shares, dealt)["response_ids"].values.tolist() == batch["response_ids"].values.tolist()
    cuts = [micro_batches(share, *limits) for share in shares]
    count = max(map(len, cuts))
    for share, cut in zip(shares, cuts, strict=True):
        padded = pad_to_count(cut, count)
        assert len(padded) == count
        assert sorted(row for rows in padded for row in rows) == list(range(len(share)))
        for micro in map(share.take, padded):
            tokens = 10 * len(set(micro["prefix"])) + len(micro["response_ids"].values)
            assert len(micro) <= limits[0] if limits[0] else tokens <= limits[1]


def test_a_rank_with_short_rows_runs_as_many_micro_batches_as_one_with_long_rows():
    long, short = (micro_batches(batch_of([length - 1] * 5), None, 100) for length in (95, 20))
    assert (len(long), len(short)) == (5, 1)
    assert sorted(pad_to_count(short, 5)) == [[0], [1], [2], [3], [4]]


def test_groups_stay_together_unless_splitting_balances_better():
    assert balance(batch_of([5] * 8, n=4), 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert sorted(map(len, balance(batch_of([50] * 4 + [1] * 4, n=4), 2))) == [4, 4]
    assert balance(batch_of([50] * 4, n=4), 2) == [[0, 1], [2, 3]]


def test_columns_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="one length"):
        Batch({"a": np.zeros(2), "b": np.zeros(3)})
