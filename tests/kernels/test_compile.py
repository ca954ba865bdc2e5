"""Compiled layers: one whole graph for all layers of a kind and any number of tokens, with the plain results."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests import plain
from tests.engine.test_architectures import PACKED
from tests.kernels.devices import CUDA, on_each_device
from tests.models import families
from tests.rollout.engines import assert_as_expected, groups, rollout_on
from tests.tiny import save_model
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig
from verl_lite.devices import compiler
from verl_lite.engine.engine import FILLER, Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.rollout.interface import Sampling, generate

pytestmark = on_each_device
SHAPE = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# Each family's settings, and its kinds of layer.
FAMILIES = {
    "llama": ({}, 1),
    "qwen2": ({}, 1),
    "qwen3": ({}, 1),
    "gemma": (PACKED["gemma"], 1),
    "gemma2": (PACKED["gemma2"] | TWO_KINDS, 2),
    "gemma3_text": (PACKED["gemma3_text"] | TWO_KINDS, 2),
    "gpt_oss": (families.FAMILIES["gpt-oss"][1] | TWO_KINDS, 2),
    "deepseek_v3": (families.FAMILIES["DeepSeek-V3"][1] | {"num_key_value_heads": 2}, 2),
}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs are traced, forward and backward. The whole runs are what has Inductor generate code."""
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "BACKEND", CompileCounterWithBackend("aot_eager"))
    return compiler.BACKEND


def batch_of(*lengths):
    prompt, responses = [3, 4, 5], [np.arange(length) % 7 + 2 for length in lengths]
    columns = {"prompt_ids": [prompt] * len(lengths), "response_ids": responses}
    return Batch(
        {"prefix": np.zeros(len(lengths), int)} | {k: Ragged.from_rows(v, np.int32) for k, v in columns.items()}
    )


@pytest.mark.parametrize("model_type", FAMILIES)
def test_training_compiles_each_kind_of_layer_once_with_gradients_and_once_without(
    device, model_type, graphs, tmp_path
):
    settings, kinds = FAMILIES[model_type]
    source = ModelConfig(path=str(save_model(tmp_path, model_type, **SHAPE | settings)))
    common = {"optim": OptimConfig(clip_grad=1e9), "recompute": model_type == "llama"}
    # The interpreter is slow, so a CPU uses its own kernel where that serves.
    fast = {"compile": True, "use_triton": device == CUDA or kinds > 1}
    engines = [Engine(EngineSpec(PolicyHead, source, device, torch.float32, **common, **more)) for more in (fast, {})]
    assert engines[0].layers.compiled.enabled and graphs.frame_count == 2 * kinds

    for batch in (FILLER, batch_of(2), batch_of(30), batch_of(126, 1)):
        plan, loss = PassPlan(max_tokens=999), lambda outputs, _: (outputs["log_probs"].sum(), {})
        ours, expected = (engine.forward(batch, plan)["log_probs"].values for engine in engines)
        np.testing.assert_allclose(ours, expected, atol=1e-4)
        ours, expected = (engine.train_step(batch, plan, loss, lr=0.0).meta["grad_norm"] for engine in engines)
        assert ours == pytest.approx(expected, rel=1e-4)
    assert engines[0].layers.compiled.enabled and graphs.frame_count == 2 * kinds


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_kind_of_layer_compiles_once_for_prefill_and_once_for_decoding(
    device, model_type, graphs, tmp_path, monkeypatch
):
    monkeypatch.setattr("verl_lite.triton_kernels.paged_attention.MOST_SPLITS", 1)
    settings, kinds = FAMILIES[model_type]
    save_model(tmp_path, model_type, **SHAPE | settings)
    rollout = rollout_on(tmp_path, FastPaths(triton=True, compile=True), device)
    for rows in (2, 5):
        requests = groups(Sampling(3), lengths=[4 + rows], n=rows)
        assert_as_expected(requests, generate(rollout, requests), [plain.load(tmp_path)])
    assert rollout.fast_paths == ["Triton attention", "compiled layers", "compiled sampling"]
    assert graphs.frame_count == 2 * kinds + 1
