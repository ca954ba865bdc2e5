"""Packing, shared prompts and the decoder against each model's stock forward."""

import numpy as np
import pytest
import torch

from tests import plain
from tests.tiny import save_model
from verl_lite.batch import Batch, Context, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig, RolloutConfig
from verl_lite.engine import heads
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.interface import Request, Sampling, generate

CPU = torch.device("cpu")
MIXED_LAYERS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
UNTIED = {"tie_word_embeddings": False}  # Or a random Gemma repeats its last token for ever.
PACKED = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "gemma": {"dtype": "bfloat16", **UNTIED},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **MIXED_LAYERS, **UNTIED},
    "gemma3_text": MIXED_LAYERS | UNTIED,
    "gpt2": {"num_key_value_heads": 4},
}
OWN_LOGITS = {"granite": {"logits_scaling": 3.0}}
STOCK = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"tie_word_embeddings": False},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
}


def engine_for(folder, **spec):
    return Engine(EngineSpec(heads.PolicyHead, ModelConfig(path=str(folder)), CPU, torch.float32, **spec))


def requests():
    prompts = [np.random.default_rng(length).integers(2, 10, length) for length in (7, 1, 3, 12) for _ in range(3)]
    return Batch({"prefix": np.arange(12) // 3, "prompt_ids": Ragged.from_rows(prompts, np.int32)})


@pytest.mark.parametrize("model_type", PACKED | OWN_LOGITS | STOCK)
def test_rollout_and_trainer_give_the_stock_log_probs(model_type, tmp_path):
    save_model(tmp_path, model_type, initializer_range=0.1, **(PACKED | OWN_LOGITS | STOCK)[model_type])
    engine, stock = engine_for(tmp_path), plain.load(tmp_path)
    assert engine.head.layout == ("padded" if model_type in STOCK else "packed"), engine.why_not_packed
    assert engine.head.reads_hidden_states == (model_type not in OWN_LOGITS)
    settings, sampling = RolloutConfig(max_num_seqs=7), Sampling(9, (1, 2), temperature=0.6)
    rollout, batch = (
        HfRollout(engine.spec.source, settings, CPU, 32, engine.named_weights(), engine.head.packs),
        requests(),
    )
    drawn = generate(
        rollout, [Request(row, Context(ids), sampling, row) for row, ids in enumerate(batch["prompt_ids"])]
    )
    batch = batch.with_columns(response_ids=Ragged.from_rows((one.tokens for one in drawn), np.int32))
    assert len(set(batch["response_ids"].lengths)) > 1
    ours = engine.forward(batch, PassPlan(max_tokens=60), temperature=0.6, entropy="value")
    for row in range(len(batch)):
        prompt, response = batch["prompt_ids"][row].tolist(), batch["response_ids"][row].tolist()
        log_probs, entropy = (t.detach() for t in plain.log_probs_and_entropy(stock, prompt, response, 0.6))
        np.testing.assert_allclose(ours["log_probs"][row], log_probs, atol=1e-4)
        np.testing.assert_allclose(ours["entropy"][row], entropy, atol=1e-4)
        np.testing.assert_allclose(drawn[row].columns["rollout_log_probs"], log_probs, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 2])
def test_responses_of_1_and_100_tokens_give_one_gradient_for_any_micro_batch_or_chunk(rows, tiny, monkeypatch):
    monkeypatch.setitem(heads.LOGITS_IN_A_CHUNK, "cpu", 70)
    lines = [{"prompt_ids": [3, 4], "response_ids": [5]}, {"prompt_ids": [3, 4], "response_ids": [6, 7, 0, 9] * 25}]
    columns = {name: Ragged.from_rows([line[name] for line in lines], np.int32) for name in lines[0]}
    engine = engine_for(tiny.model, optim=OptimConfig(clip_grad=1e9), recompute=True)

    def loss(outputs, _):
        return -outputs["log_probs"].sum() / 101, {}

    result = engine.train_step(Batch(columns | {"prefix": np.zeros(2, int)}), PassPlan(max_rows=rows), loss, lr=0.0)
    expected = (
        torch.cat([g.flatten() for g in plain.policy_gradient(tiny.model, lines, [1, 1]).values()]).double().norm()
    )
    assert result.meta["grad_norm"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_checkpoint_that_lacks_a_weight_is_not_filled_in_at_random(tmp_path):
    save_model(tmp_path)
    source = ModelConfig(path=str(tmp_path), override_config={"num_hidden_layers": 3})
    with pytest.raises(ValueError, match=r"lacks these weights.*layers\.2"):
        Engine(EngineSpec(heads.PolicyHead, source, CPU, torch.float32))


def test_large_key_biases_in_bf16_do_not_count_against_packing(tmp_path):
    """Qwen2.5's reach about 175."""
    model = plain.load(save_model(tmp_path, "qwen2", initializer_range=0.1))
    for layer in model.model.layers:
        for projection, size in ((layer.self_attn.k_proj, 175), (layer.self_attn.q_proj, 60)):
            projection.bias.data[15::16] = size
    model.save_pretrained(tmp_path)
    assert Engine(EngineSpec(heads.PolicyHead, ModelConfig(path=str(tmp_path)), CPU, torch.bfloat16)).head.packs
