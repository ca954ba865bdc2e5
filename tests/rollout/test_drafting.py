"""Guessed tokens save decode steps, and change no sample."""

import numpy as np
import pytest

from tests import plain
from tests.rollout.engines import assert_as_expected, groups, rollout_on
from tests.rollout.test_hf import SLOT_GB, tokens_computed
from tests.tiny import save_model
from verl_lite.batch import Context
from verl_lite.rollout.hf.drafting import FEW_ROWS, Drafter
from verl_lite.rollout.interface import Request, Sampling, generate


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("repeats"), initializer_range=0.1)


@pytest.mark.parametrize("limits", [{}, {"kv_cache_gb": 150 * SLOT_GB}, {"max_draft_tokens": 1}])
def test_right_and_wrong_guesses_leave_the_stock_models_samples(limits, folder):
    rollout = rollout_on(folder, context=80, **limits)
    requests = groups(Sampling(60, (1,), temperature=0.2), lengths=(7, 12), n=2)
    assert_as_expected(requests, generate(rollout, requests), [plain.load(folder)])
    counters = rollout.counters()
    assert 0 < counters["accepted_draft_tokens"] < counters["draft_tokens"]
    assert rollout._scheduler._kv_slots._in_use == 0


def test_a_row_that_repeats_a_finished_sibling_takes_few_steps_and_stops_where_it_did(folder):
    prompt = Context(np.arange(2, 9))
    (whole,) = generate(rollout_on(folder, context=128), [Request(0, prompt, Sampling(100, temperature=3), 5)])
    requests = [Request(row, prompt, Sampling(length, temperature=3), 5) for row, length in enumerate((100, 90))]
    steps = {}
    for most in (0, 8):
        rollout = rollout_on(folder, context=128, max_num_seqs=1, max_draft_tokens=most)
        passes = tokens_computed(rollout)
        assert generate(rollout, requests)[1].tokens.tolist() == whole.tokens[:90].tolist()
        steps[most] = len(passes) - 101
    assert steps[0] == 90 and steps[8] < 45


def test_a_guessed_stop_token_ends_the_row(folder, monkeypatch):
    monkeypatch.setattr(Drafter, "_worth_trying", lambda self, length, most, rows: most)
    prompt, rollout = Context(np.arange(2, 9)), rollout_on(folder, max_num_seqs=1)
    first = Request(0, prompt, Sampling(30, temperature=3), 5)
    tokens = generate(rollout, [first])[0].tokens.tolist()
    stop = max(set(tokens[:-3]), key=tokens.index)
    requests = [first, Request(1, prompt, Sampling(30, (stop,), temperature=3), 5)]
    assert_as_expected(requests, generate(rollout, requests), [plain.load(folder)])


def test_the_likeliest_tokens_of_each_place_come_through_guesses(folder):
    requests = groups(Sampling(40, temperature=0.3, top_k=2, kept_width=2), lengths=[5], n=2)
    rollouts = [rollout_on(folder, max_draft_tokens=most) for most in (8, 0)]
    for ours, expected in zip(*(generate(rollout, requests) for rollout in rollouts), strict=True):
        for name, values in expected.columns.items():
            np.testing.assert_allclose(ours.columns[name], values, atol=1e-4)
    assert rollouts[0].counters()["accepted_draft_tokens"]


def test_nothing_is_guessed_for_many_rows_and_little_where_guesses_keep_failing(folder):
    many, noisy = rollout_on(folder), rollout_on(folder, context=256)
    generate(many, groups(Sampling(30, temperature=0), lengths=[5], n=FEW_ROWS + 1))
    generate(noisy, groups(Sampling(200, temperature=50), lengths=[5], n=2))
    assert many.counters()["draft_tokens"] == 0
    assert noisy.counters()["draft_tokens"] < 50  # A guess costs about 4% of a step, so this is 1% of 200 steps.
