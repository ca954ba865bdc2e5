"""An episode may leave several token sequences, and they carry whatever per-token columns the rollout gives."""

from typing import get_args

import numpy as np
import pytest
import torch

from tests import plain
from tests.runs import ACTOR, VARIED, relative_gap
from verl_lite import register_policy_loss
from verl_lite.config.roles import Aggregation
from verl_lite.episodes import runner
from verl_lite.episodes.episode import TokenSequence
from verl_lite.errors import RunFailedError
from verl_lite.rollout.pending import Pending

ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
# Two updates, so that the second is off-policy, and a mini-batch must hold whole episodes.
EVERY_TERM = (f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.entropy_coeff=0.1", f"{ACTOR}.use_kl_loss=true")


def in_pieces(whole, length=2):
    """Each piece has everything before it as its context."""
    pieces = []
    for start in range(0, len(whole.tokens), length):
        span = slice(start, start + length)
        context = whole.context.followed_by(whole.tokens[:start])
        columns = {name: values[span] for name, values in whole.columns.items()}
        pieces.append(TokenSequence(context, whole.tokens[span], whole.loss_mask[span], columns))
    return pieces


@pytest.fixture
def cut_episodes(monkeypatch):
    """After this call, every episode is cut. Returns a list that gets each one's count of sequences."""
    run_episode = runner.run_episode
    counts = []

    async def run_and_cut(*arguments):
        episode = await run_episode(*arguments)
        episode.sequences = in_pieces(*episode.sequences)
        counts.append(len(episode.sequences))
        return episode

    def cut():
        monkeypatch.setattr(runner, "run_episode", run_and_cut)
        return counts

    return cut


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_a_cut_episode_gives_the_gradient_of_the_whole_one(aggregation, train, cut_episodes):
    settings = (*ONE_STEP, *EVERY_TERM, f"{ACTOR}.loss_agg_mode={aggregation}")
    whole = train(*settings)
    counts = cut_episodes()
    for workers in (1, 2):
        cut = train(*settings, f"{ACTOR}.ppo_micro_batch_size_per_gpu=5", workers=workers)
        # The second update comes after a step of AdamW, which magnifies the first one's rounding.
        assert relative_gap(cut.first_gradient(), whole.first_gradient()) < 1e-4
        for name in ("critic/score/mean", "critic/advantages/mean", "response_length/mean", "actor/entropy"):
            assert cut.metrics[0][name] == pytest.approx(whole.metrics[0][name], abs=1e-5), name
    assert set(counts) == {1, 2, 3}


@pytest.mark.parametrize("estimator", ["rloo", "opo", "reinforce_plus_plus", "remax"])
def test_baselines_count_episodes(estimator, train, cut_episodes):
    settings = (*ONE_STEP, f"algorithm.adv_estimator={estimator}", "algorithm.gamma=0.9")
    whole = train(*settings)
    cut_episodes()
    assert relative_gap(train(*settings).first_gradient(), whole.first_gradient()) < 1e-5


def test_gae_across_sequences_is_refused(train, cut_episodes):
    cut_episodes()
    with pytest.raises(RunFailedError, match=r"token sequences\. GAE needs each token's value to follow"):
        train(*ONE_STEP, "algorithm.adv_estimator=gae")


@register_policy_loss("only_odd_tokens", needs=["is_odd"])
def only_odd_tokens(inputs, config):
    return -inputs.advantages * inputs.log_probs * inputs["is_odd"], {}


def test_a_new_column_from_the_rollout_reaches_a_loss(train, tiny, monkeypatch):
    """Only the two ends know of it: the engine's record of a request, and the loss above."""
    extend = Pending.extend

    def extend_with_a_column(self, tokens, *arguments):
        extend(self, tokens, *arguments, is_odd=np.asarray(tokens, np.float32) % 2)

    monkeypatch.setattr(Pending, "extend", extend_with_a_column)
    loss = (f"{ACTOR}.policy_loss.loss_mode=only_odd_tokens", f"actor_rollout_ref.model.external_lib={__name__}")
    run = train(*ONE_STEP, *loss, f"{ACTOR}.ppo_micro_batch_size_per_gpu=5")

    lines = run.responses()
    advantages = zip(lines, plain.grpo_advantages(lines), strict=True)
    by_token = [advantage * (torch.tensor(line["response_ids"]) % 2) for line, advantage in advantages]
    assert relative_gap(run.first_gradient(), plain.policy_gradient(tiny.model, lines, by_token)) < 1e-4
