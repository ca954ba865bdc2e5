"""With top-k, top-p or min-p, the policy that is trained is the one that drew the samples."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests import plain
from tests.agents.chat import chat_overrides, environment
from tests.models.families import save_family
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, relative_gap
from tests.tiny import save_model

ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
WARPERS = {"min_p": MinPLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}


def stock_step(folder, lines, temperature=1.0, most_kept=99, **limits):
    """The gradient over the tokens that transformers' own samplers keep, and how many those are at each place."""
    model, total, counts = plain.load(folder), 0, []
    for line, advantage in zip(lines, plain.grpo_advantages(lines), strict=True):
        response, sampled = line["response_ids"], plain.sampled(line)
        logits = model(torch.tensor([line["prompt_ids"] + response[:-1]])).logits[0, -len(response) :] / temperature
        kept = logits
        for name in filter(limits.__contains__, WARPERS):
            kept = WARPERS[name](limits[name])(None, kept)
        count = kept.isfinite().sum(-1, keepdim=True)
        log_probs = torch.where(count <= most_kept, kept, logits).log_softmax(-1)[range(len(response)), response]
        total += -advantage * log_probs[sampled].sum()
        counts += count[sampled, 0].tolist()
    return plain.gradient_of(model, total / len(counts)), np.array(counts)


def as_settings(limits):
    return [f"{ROLLOUT}.{name}={value}" for name, value in limits.items()]


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("Llama", {"top_k": 3}),
        ("Llama", {"top_p": 0.8}),
        ("Llama", {"min_p": 0.3, "temperature": 0.7}),
        ("Granite", {"top_k": 6, "top_p": 0.7, "min_p": 0.5}),
        ("LFM2", {"top_p": 0.8}),
    ],
)
def test_the_gradient_is_that_of_the_renormalised_policy(name, limits, train, tmp_path):
    model = save_family(tmp_path, name)
    run = train(
        *ONE_STEP, f"{MODEL}.path={model}", *as_settings(limits), f"{ACTOR}.use_kl_loss=true", "trainer.test_freq=1"
    )
    expected, counts = stock_step(model, run.responses(), **limits)
    assert relative_gap(run.first_gradient(), expected) < 1e-5
    metrics = run.metrics[0]
    assert max(metrics["training/rollout_log_probs_diff_max"], abs(metrics["actor/kl_loss"])) < 1e-5
    assert metrics["kept_tokens/mean"] == pytest.approx(counts.mean()) and metrics["kept_tokens/overflow_ratio"] == 0


def test_a_flat_place_takes_the_whole_vocabulary_and_0_makes_all_do_so(train, tmp_path):
    model = save_family(tmp_path, "Llama")
    for most in (5, 0):
        run = train(*ONE_STEP, f"{MODEL}.path={model}", f"{ROLLOUT}.top_p=0.8", f"{ROLLOUT}.max_kept_tokens={most}")
        expected, counts = stock_step(model, run.responses(), most_kept=most, top_p=0.8)
        assert relative_gap(run.first_gradient(), expected) < 1e-5
        assert run.metrics[0]["training/rollout_log_probs_diff_max"] < 1e-5
        assert not most or 0 < run.metrics[0]["kept_tokens/overflow_ratio"] == pytest.approx((counts > most).mean())


def test_distillation_keeps_the_whole_vocabulary(train, tmp_path):
    teacher = f"distillation.teacher_models.teacher_model.model_path={save_model(tmp_path, seed=1)}"
    run = train(*ONE_STEP, f"{ROLLOUT}.top_k=1", "distillation.enabled=true", teacher)
    assert abs(run.metrics[0]["actor/distillation/kl"]) > 1e-3 and "kept_tokens/mean" not in run.metrics[0]


def test_each_turn_keeps_its_own_tokens_across_workers(train, tmp_path):
    chat = chat_overrides(tmp_path)
    settings = [*environment("Chatty"), f"{ROLLOUT}.top_k=3", f"{ACTOR}.ulysses_sequence_parallel_size=2"]
    run = train(*ONE_STEP, *chat, *settings, workers=2)
    assert any(0 in line["response_mask"] for line in run.responses())
    assert relative_gap(run.first_gradient(), stock_step(tmp_path / "model", run.responses(), top_k=3)[0]) < 1e-5
