"""Step 2 trains on samples of version 0, and each correction must give its own gradient, however the batch is split."""

import pytest
import torch

from tests import plain
from tests.runs import ACTOR, VARIED, ahead, relative_gap

# With no momentum, AdamW's first moment is the last step's gradient.
STALE = (*VARIED, *ahead("colocate_async", 1), f"{ACTOR}.optim={{betas: [0, 0.9], clip_grad: 1e9}}")


def decoupled(ratio, advantage):
    return ratio.clamp(max=2), torch.ones_like(ratio)


def decoupled_with_rejection(ratio, advantage):
    kept = ((ratio > 1 / 1.3) & (ratio < 1.3)).float()
    return ratio * kept, kept


def bypass(ratio, advantage):
    unclipped = ratio < 1.2 if advantage > 0 else (ratio > 0.8) & (ratio < 3)
    return ratio * unclipped, torch.ones_like(ratio)


def reinforce_with_rejection(ratio, advantage):
    return ratio.prod().clamp(max=2) * (ratio.log().square() / 2 <= 0.05), torch.ones_like(ratio)


# For each token, a function gives the factor of its policy gradient, and whether it counts in the mean.
CASES = {
    decoupled: [],
    decoupled_with_rejection: ["rollout_rs=token_k1", "rollout_rs_threshold=1.3"],
    bypass: ["bypass_mode=true"],
    reinforce_with_rejection: [
        *("bypass_mode=true", "loss_type=reinforce", "rollout_is=sequence"),
        *("rollout_rs=token_k2", "rollout_rs_threshold=0.05"),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient(case, train, tiny):
    settings = [f"algorithm.rollout_correction.{setting}" for setting in CASES[case]]
    run = train(*STALE, *settings, "trainer.save_freq=1", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3", workers=2)
    lines, rollout, trainer = run.responses(2), plain.load(tiny.model), plain.load(tiny.model)
    trainer.load_state_dict(run.weights(1))
    total = tokens = 0
    for line, advantage in zip(lines, plain.grpo_advantages(lines), strict=True):
        ids = line["prompt_ids"], line["response_ids"]
        new, old = (plain.log_probs_and_entropy(model, *ids)[0] for model in (trainer, rollout))
        factors, counted = case((new - old).detach().exp(), advantage)
        total, tokens = total + (-advantage * factors * new).sum(), tokens + counted.sum()
    expected, saved = plain.gradient_of(trainer, total / tokens), run.saved(2)
    assert relative_gap({name: saved[f"optimizer.{name}.exp_avg"] for name in expected}, expected) < 1e-4
    assert run.metrics[1]["training/off_policy/trajectory_staleness/min"] == 1
    assert "rejection" not in case.__name__ or 0 < run.metrics[1]["rollout_corr/rollout_rs_masked_fraction"] < 1
