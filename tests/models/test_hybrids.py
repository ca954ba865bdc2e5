"""Qwen3.5's linear attention on the packed path and in the pooled rollout, against the stock model."""

import numpy as np
import pytest
import torch

from tests import plain
from tests.engine.test_architectures import engine_for
from tests.models.families import save_family
from tests.models.test_families import gradient_gap
from tests.rollout.engines import assert_as_expected, groups, rollout_on
from tests.rollout.test_hf import tokens_computed
from tests.runs import ACTOR, ROLLOUT
from tests.tiny import EOS, save_rows
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.rollout.interface import Sampling, generate


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """With its usual decay, a state would forget within a few tokens, and a wrong one would not show."""
    model = plain.load(folder := save_family(tmp_path_factory.mktemp("hybrid"), "Qwen3.5"))
    with torch.no_grad():
        model.model.layers[0].linear_attn.A_log.fill_(-4)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("ulysses", [1, 2])
def test_prompts_of_several_chunks_and_responses_of_any_length_give_the_stock_gradient(
    ulysses, hybrid, one_step, tmp_path
):
    rows = save_rows(tmp_path / "rows.jsonl", [("abcdefg" * 20)[:length] for length in (1, 2, 70, 140)])
    settings = [f"data.train_files={rows}", "data.train_batch_size=4", "data.max_prompt_length=150", f"{ROLLOUT}.n=3"]
    run = one_step(hybrid, *settings, f"{ACTOR}.ulysses_sequence_parallel_size={ulysses}", workers=ulysses)
    assert gradient_gap(run, hybrid) < 1e-5 and run.metrics[0]["training/rollout_log_probs_diff_max"] < 1e-4


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 2}, {"max_num_batched_tokens": 4}, {"kv_cache_gb": 1e-4}])
def test_rows_join_and_leave_with_their_own_states(settings, hybrid):
    rollout, requests = rollout_on(hybrid, **settings), groups(Sampling(12, (EOS,)))
    for _ in range(2):  # The second time, each batch slot holds another row's old state.
        assert_as_expected(requests, generate(rollout, requests), [plain.load(hybrid)])
        requests.reverse()


def test_a_group_computes_its_prompt_once(hybrid):
    rollout = rollout_on(hybrid)
    counts = tokens_computed(rollout)
    generate(rollout, groups(Sampling(2), lengths=(7, 12), n=4))
    assert counts == [6 + 11, 8, 8]


def test_short_responses_count_as_whole_chunks_in_the_token_budget(hybrid):
    engine = engine_for(hybrid)
    columns = {"prompt_ids": Ragged.from_rows([[3] * 8] * 16), "response_ids": Ragged.from_rows([[4, 5]] * 16)}
    batch = Batch(columns | {"prefix": np.zeros(16, int)})
    assert max(map(len, engine._micro_batches(batch, PassPlan(max_tokens=4 * (8 + 4 * 64))))) == 4
