import json

import pytest

from verl_lite.data.sampler import PromptSampler


def batches(sampler, count):
    return [(sampler.take(3).tolist(), sampler.epoch) for _ in range(count)]


@pytest.mark.parametrize("rows", [6, 8])
def test_only_a_partial_last_batch_is_dropped(rows):
    assert batches(PromptSampler(rows, False, 0), 3) == [([0, 1, 2], 0), ([3, 4, 5], 0), ([0, 1, 2], 1)]


def test_an_epoch_is_a_permutation_set_by_seed_and_epoch_alone():
    whole, pieces = PromptSampler(30, True, 1), PromptSampler(30, True, 1)
    first, second = whole.take(30).tolist(), whole.take(30).tolist()
    assert sorted(first) == sorted(second) == list(range(30))
    assert second != first != PromptSampler(30, True, 2).take(30).tolist()
    assert [pieces.take(20).tolist(), pieces.take(20).tolist()] == [first[:20], second[:20]]


@pytest.mark.parametrize("taken", range(8))
def test_a_restored_sampler_carries_on(taken):
    original, restored = PromptSampler(10, True, 1), PromptSampler(10, True, 1)
    batches(original, taken)
    restored.restore(json.loads(json.dumps(original.state())))
    assert batches(restored, 7) == batches(original, 7)


def test_a_batch_larger_than_the_data_is_an_error():
    with pytest.raises(ValueError, match="3 from 2 rows"):
        PromptSampler(2, True, 0).take(3)
