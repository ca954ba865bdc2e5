"""The path of models that cannot be packed: padded batches in training, and static batches in decoding."""

import numpy as np
import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2

from tests import plain
from tests.engine.test_architectures import engine_for
from tests.models.families import save_family
from tests.models.test_families import gradient_gap
from tests.rollout.engines import assert_as_expected, drain, groups, rollout_on, weights_of
from tests.runs import ACTOR
from verl_lite.batch import Batch, Ragged
from verl_lite.batch.partition import padded_micro_batches
from verl_lite.rollout.interface import Sampling, generate


def counting_forwards(rollout):
    shapes = []
    rollout._model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


def test_micro_batches_have_similar_lengths_and_count_their_padding():
    lengths = [5, 40, 6, 39, 100, 38, 21, 7]
    rows = {"prompt_ids": [[0]] * 8, "response_ids": [[0] * (length - 1) for length in lengths]}
    batch = Batch({name: Ragged.from_rows(column, np.int32) for name, column in rows.items()})
    assert padded_micro_batches(batch, None, 80) == [[4], [1, 3], [5, 6], [7, 2, 0]]
    assert padded_micro_batches(batch, 3, None) == [[4], [1, 3, 5], [6], [7, 2, 0]]


def test_the_gradient_is_the_same_in_small_micro_batches_on_one_worker(one_step, tmp_path):
    model = save_family(tmp_path, "LFM2")
    assert gradient_gap(one_step(model, f"{ACTOR}.ppo_micro_batch_size_per_gpu=3", workers=1), model) < 1e-4


@pytest.mark.parametrize("name", ["Qwen3.5", "Bamba, a Mamba hybrid"])
def test_a_batch_reads_each_prompt_once_and_takes_one_forward_pass_a_token(name, tmp_path):
    rollout, requests = rollout_on(save_family(tmp_path, name), packs=False), groups(Sampling(9, (1, 2)))
    shapes, done = counting_forwards(rollout), generate(rollout, requests)
    assert_as_expected(requests, done, [plain.load(tmp_path)])
    assert shapes[0] == (4, 12) and len(shapes) == max(len(one.tokens) for one in done)
    assert shapes[-1][0] < 12  # The rows that have ended are gone.


def test_rows_that_arrive_one_by_one_are_aborted_or_get_new_weights_draw_the_same_tokens(tmp_path):
    rollout, model = rollout_on(save_family(tmp_path, "LFM2"), packs=False, max_num_seqs=9), plain.load(tmp_path)
    requests, done, shapes = groups(Sampling(14), n=4), [], counting_forwards(rollout)
    for request in requests:
        rollout.add([request])
        shapes.clear()
        done += rollout.step() + rollout.abort([1] * (request.id == 5))
        assert len(shapes) <= 4
    rollout.load_weights(weights_of(model), version=1)
    assert_as_expected(requests, done + drain(rollout), [model, model])


def test_a_model_that_would_read_its_padding_decodes_only_equal_lengths_together(tmp_path, monkeypatch):
    folder = save_family(tmp_path, "LFM2", pad_token_id=None)
    monkeypatch.setattr(modeling_lfm2, "apply_mask_to_padding_states", lambda states, _: states)
    rollout, requests = rollout_on(folder, packs=False), groups(Sampling(5))
    assert rollout.fast_paths == ["batches of equal lengths of up to 256 responses"]
    assert_as_expected(requests, generate(rollout, requests), [plain.load(folder)])


def test_the_cache_limit_and_the_prefill_limit_hold(tmp_path):
    rollout = rollout_on(save_family(tmp_path, "LFM2"), packs=False, kv_cache_gb=5 * 2**-15, max_num_batched_tokens=14)
    requests, shapes = groups(Sampling(5)), counting_forwards(rollout)
    assert_as_expected(requests, generate(rollout, requests), [plain.load(tmp_path)])
    # A row of 64 tokens has 32 KiB of keys and values, and a little state besides.
    assert max(rows for rows, _ in shapes) == 4 and max(rows * length for rows, length in shapes) <= 14


def test_a_model_whose_rows_affect_each_other_trains_one_sequence_at_a_time(tmp_path, monkeypatch):
    folder, forward = save_family(tmp_path, "LFM2"), modeling_lfm2.Lfm2MLP.forward
    monkeypatch.setattr(modeling_lfm2.Lfm2MLP, "forward", lambda mlp, x: forward(mlp, x + torch.mean(x, 0)))
    assert engine_for(folder).head.layout == "single"
    assert rollout_on(folder, packs=False).fast_paths == ["one response at a time"]
