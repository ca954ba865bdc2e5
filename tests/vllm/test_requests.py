"""The request-level interface on real vLLM."""

import os

import numpy as np
import pytest
import torch

from tests import plain
from tests.rollout.engines import CPU, drain, groups, weights_of
from tests.tiny import save_model
from verl_lite.config.roles import ModelConfig, RolloutConfig
from verl_lite.controller import RayWorkerGroup, register
from verl_lite.rollout.interface import Sampling
from verl_lite.rollout.vllm.engine import VllmRollout

pytestmark = pytest.mark.vllm


class Interrupted:
    @register(slow=True)
    def run(self, folders, requests):
        """Of 12 requests, 8 start. One of those and one that waits are aborted, and then the weights change."""
        config = RolloutConfig(
            max_num_seqs=8, tensor_model_parallel_size=2, kv_cache_gb=0.1, gpu_memory_utilization=0.1
        )
        rollout = VllmRollout(ModelConfig(path=str(folders[0])), config, CPU, torch.float32, 64)
        from vllm import envs

        passes = rollout._engine.vllm_config.compilation_config.pass_config
        assert not (envs.VLLM_ALLREDUCE_USE_SYMM_MEM or envs.VLLM_ALLREDUCE_USE_FLASHINFER or passes.fuse_allreduce_rms)
        rollout.add(requests)
        rollout.load_weights(weights_of(plain.load(folders[0])), version=3)
        completions = [one for _ in range(3) for one in rollout.step()]
        completions += rollout.abort([0, 11, 99])
        rollout.sleep()
        rollout.load_weights(weights_of(plain.load(folders[1])), version=4)
        return completions + drain(rollout), set(os.listdir("/dev/shm"))


def test_aborts_and_new_weights_in_the_middle_of_responses(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    folders = [save_model(tmp_path / str(seed), seed=seed, initializer_range=0.1) for seed in (0, 1)]
    requests, segments = groups(Sampling(8)), set(os.listdir("/dev/shm"))
    with RayWorkerGroup({"role": Interrupted}, workers_per_node=2) as group:
        completions, segments_meanwhile = group["role"].run(folders, requests)[0]
    assert segments_meanwhile <= segments  # So not even a kill of every process could leave one.

    by_id, models = {one.id: one for one in completions}, dict(zip((3, 4), map(plain.load, folders), strict=True))
    assert sorted(one.id for one in completions) == list(range(12))
    assert [by_id[number].finish_reason for number in (0, 1, 11)] == ["abort", "length", "abort"]
    before = len(by_id[0].tokens)
    assert 0 < before <= 3 and not len(by_id[11].tokens)
    assert by_id[1].columns["rollout_versions"].tolist() == [3] * before + [4] * (8 - before) and set(
        by_id[10].columns["rollout_versions"]
    ) == {4}
    for one in (one for one in completions if len(one.tokens)):
        for version, model in models.items():
            expected = plain.log_probs_and_entropy(model, requests[one.id].prompt.tokens.tolist(), one.tokens.tolist())[
                0
            ]
            drawn_by_it = one.columns["rollout_versions"] == version
            np.testing.assert_allclose(
                one.columns["rollout_log_probs"][drawn_by_it], expected.detach()[drawn_by_it], atol=1e-3
            )
