"""The buffer's bookkeeping, under random finishing orders, with no worker."""

import json
import random
from collections import Counter

import pytest

from tests.runs import ACTOR, ahead
from verl_lite import load_config
from verl_lite.config.plan import make_plan
from verl_lite.data.prompt_queue import PromptQueue
from verl_lite.data.sampler import PromptSampler
from verl_lite.episodes.buffer import Buffer

ROWS, EPOCHS = 30, 3


def plan_for(batch, batches_ahead, bound, strategy="wait", sync_every=1):
    settings = [f"data.train_batch_size={batch}", f"{ACTOR}.ppo_mini_batch_size={batch}"]
    settings += [f"trainer.v1.sampler={{max_off_policy_threshold: {bound}, max_off_policy_strategy: {strategy}}}"]
    settings += [f"trainer.v1.separate_async.parameter_sync_step={sync_every}"]
    return make_plan(load_config([*settings, *ahead("separate_async", batches_ahead)]))


def new_queue(state=None, epochs=None):
    queue = PromptQueue(PromptSampler(ROWS, True, 0), epochs)
    if state:
        queue.restore(json.loads(state))
    return queue


def finish(buffer, groups):
    for group in groups:
        group.progress.generated = group.progress.rewarded = True
    buffer.newly_finished()


def wait_for_a_step(buffer, step, version, draw):
    """Rows that are multiples of 5 finish only when nothing else is left to."""
    while not (groups := buffer.take(step)):
        buffer.admit(step, version)
        running = [group for group in buffer.groups if not group.progress.rewarded]
        assert running, "The step would wait for ever"
        finish(buffer, [draw.choice([group for group in running if group.queued.row % 5] or running)])
    return groups


@pytest.mark.parametrize("seed", range(40))
def test_the_bound_always_holds_and_each_prompt_is_trained_once_across_kills(seed):
    draw = random.Random(seed)
    batch, sync_every = draw.choice([1, 3, 5]), draw.choice([1, 1, 2, 3])
    bound = sync_every + draw.choice([0, 1, 2, 6])
    plan, steps = (
        plan_for(batch, draw.choice([0, 0.4, 1, 2.5, 9]), bound, sync_every=sync_every),
        EPOCHS * ROWS // batch,
    )
    trained, saved, buffer = [], (None, 0), None
    while len(trained) < steps:
        if buffer is None or draw.random() < 0.05:
            queue, trained, version = new_queue(saved[0]), trained[: saved[1]], saved[1]
            buffer = Buffer(plan, queue, steps, batch, filters=False)
        step = len(trained) + 1
        version = step - 1 if step - 1 - version >= sync_every else version
        buffer.admit(step, version)
        trained.append(groups := wait_for_a_step(buffer, step, version, draw))
        assert len(groups) == batch and all(step - group.version <= bound for group in groups)
        assert len(buffer.groups) <= plan.rollout.prompts_ahead
        if draw.random() < 0.5:
            saved = json.dumps(queue.state()), step
    draws = [group.queued for groups in trained for group in groups]
    assert Counter(one[:2] for one in draws) == Counter((row, epoch) for row in range(ROWS) for epoch in range(EPOCHS))
    assert len({one[2:] for one in draws}) == len(draws) and queue.pending == []


def test_a_step_takes_the_oldest_ready_groups_and_waits_only_at_the_bound():
    buffer = Buffer(plan_for(2, 2, bound=3), new_queue(), 99, 2, filters=False)
    slow, *others = buffer.admit(1, 0)
    finish(buffer, others)
    assert buffer.take(1) == others[:2]
    finish(buffer, buffer.admit(2, 1))
    assert buffer.take(2) == others[2:4]
    finish(buffer, buffer.admit(3, 2))
    assert buffer.take(3) is None
    finish(buffer, [slow])
    assert buffer.take(3) == [slow, others[4]]


def test_with_drop_a_step_never_waits_for_an_old_group():
    buffer = Buffer(plan_for(2, 1, 2, "drop"), new_queue(), 99, 2, filters=False)
    slow, *others = buffer.admit(1, 0)
    finish(buffer, others)
    for step in (1, 2):
        assert buffer.too_old(step) == [] and buffer.take(step)
        finish(buffer, buffer.admit(step + 1, step))
    assert buffer.too_old(3) == [slow]


def test_nothing_is_drawn_after_the_last_epoch_and_a_step_needs_a_whole_batch():
    buffer = Buffer(plan_for(10, 9, bound=10), new_queue(epochs=1), 99, 10, filters=False)
    groups = buffer.admit(1, 0)
    assert sorted(group.queued.row for group in groups) == list(range(ROWS))
    buffer.remove(groups[10:])
    assert buffer.admit(1, 0) == [] and not buffer.has_run_dry()
    buffer.remove(groups[:1])
    assert buffer.has_run_dry()
