"""The captured decode step. On a CPU, a recording stands in for the CUDA graph."""

import numpy as np
import pytest
import torch

from tests import plain
from tests.engine.test_architectures import PACKED
from tests.kernels.devices import CUDA, on_each_device
from tests.kernels.recording import Waits, record
from tests.rollout.engines import assert_as_expected, drain, groups, rollout_on, tokens_of, weights_of
from tests.tiny import save_model
from verl_lite.batch import Context
from verl_lite.devices.memory import GIB
from verl_lite.rollout.hf.graphs import CudaGraphs
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.rollout.interface import Request, Sampling, generate

pytestmark = on_each_device
SMALL = {"num_key_value_heads": 1, "num_attention_heads": 2, "initializer_range": 0.1}


class Counting:
    def __init__(self, device):
        self._capture, self.captures = CudaGraphs() if device == CUDA else record, 0

    def __call__(self, step):
        self.captures += 1
        return self._capture(step)


def test_rows_finish_and_join_across_a_sleep_and_new_weights(device, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_lite.rollout.hf.pooled_decoder.BURST", 4)
    monkeypatch.setattr("verl_lite.triton_kernels.paged_attention.MOST_SPLITS", 2)
    folders = [save_model(tmp_path / str(seed), seed=seed, **SMALL) for seed in (0, 1)]
    models, capture = [plain.load(folder) for folder in folders], Counting(device)
    rollout = rollout_on(folders[0], FastPaths(True, device == CUDA, capture), device, max_num_seqs=9)
    assert "CUDA graphs" in rollout.fast_paths
    requests = groups(Sampling(11, (1,), temperature=1.5))
    late = [Request(20, Context(np.array([5, 6])), Sampling(6, temperature=0), 0)]

    rollout.add(requests)
    completions = rollout.step()
    rollout.add(late)
    completions += rollout.step() + rollout.abort([11])
    rollout.sleep()
    assert not rollout.decoder.pool.layers[0].keys.numel()
    taken = [torch.full((size,), torch.nan, device=device) for size in range(1000, 9000, 100)]  # The pool must move.
    rollout.load_weights(weights_of(models[1], device), version=1)
    completions += drain(rollout)

    assert_as_expected(requests + late, completions, models)
    assert {one.finish_reason for one in completions} == {"stop", "length", "abort"}
    assert any(set(one.columns["rollout_versions"]) == {0, 1} for one in completions) and all(
        one.isnan().all() for one in taken
    )
    assert capture.captures == 2  # One for 8 rows, and one for 16.
    rollout.load_weights(weights_of(models[0], device), version=0)
    assert tokens_of(generate(rollout, requests[:3])) == tokens_of(generate(rollout_on(folders[0]), requests[:3]))
    assert capture.captures == 2


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"])
def test_each_family_can_be_captured_and_waits_once_in_a_burst(device, model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_lite.triton_kernels.paged_attention.MOST_SPLITS", 1)
    save_model(tmp_path, model_type, **PACKED[model_type] | SMALL, pad_token_id=None)
    rollout = rollout_on(tmp_path, FastPaths(True, False, Counting(device)), device)
    assert rollout.fast_paths == ["Triton attention", "CUDA graphs"]
    requests = groups(Sampling(9, top_k=4), lengths=[5], n=2)
    generate(rollout, groups(Sampling(1, top_k=4), lengths=[2], n=1))  # The capture for top-k.
    with Waits() as waits:
        completions = generate(rollout, requests)
    assert waits.count == 1
    assert_as_expected(requests, completions, [plain.load(tmp_path)])


def test_a_full_pool_and_a_growing_one_need_no_new_capture(device, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_lite.triton_kernels.paged_attention.MOST_SPLITS", 1)
    save_model(tmp_path, **SMALL, num_hidden_layers=1)
    capture, requests = Counting(device), groups(Sampling(50), lengths=[3], n=2)
    rollout = rollout_on(tmp_path, FastPaths(True, False, capture), device, kv_cache_gb=80 * 256 / GIB)
    assert_as_expected(requests, generate(rollout, requests), [plain.load(tmp_path)])
    assert (capture.captures, len(rollout.decoder.pool.layers[0].keys)) == (1, 80)
