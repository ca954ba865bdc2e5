"""Prompts that are skipped, filtered or dropped, and the epochs from which they are replaced."""

import itertools

import pytest

from tests.agents.chat import MULTI_TURN, chat_overrides, save_secrets
from tests.runs import ahead
from tests.tiny import save_rows
from tests.trainer.test_checkpoints import checkpoints, steps
from verl_lite import RewardError

CODE = """
import asyncio, zlib

def varied(solution_str):
    return zlib.crc32(solution_str.encode()) % 100 / 100

async def fails_for(solution_str, ground_truth, letters):
    assert ground_truth not in letters
    await asyncio.sleep(0.2)
    return varied(solution_str)

async def never_for_g(solution_str, ground_truth):
    await asyncio.sleep(50 * (ground_truth == "g"))
    return varied(solution_str)

def constant_for_g(solution_str, ground_truth):
    return 0 if ground_truth == "g" else varied(solution_str)

class Works:
    async def step(self, reply):
        await asyncio.sleep(0.2)
        return None, varied(reply), True

class Fails:
    async def step(self, reply):
        raise ValueError
"""
FUNCTION = "reward.custom_reward_function"
FILTER = "algorithm.filter_groups.enable=true"
ONE_EPOCH = ("trainer.total_training_steps=null", "trainer.total_epochs=1", "data.shuffle=false")
DROP = (*ahead("colocate_async", 2), "trainer.v1.sampler={max_off_policy_threshold: 3, max_off_policy_strategy: drop}")


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "replaced.py"
    path.write_text(CODE)
    return path


@pytest.mark.parametrize("mode", [ahead("colocate_async", 2), [FILTER]], ids=["async", "filter"])
def test_a_prompt_whose_episodes_all_fail_is_replaced_and_counted(mode, train, code, tmp_path):
    settings = [*chat_overrides(tmp_path), f"{FUNCTION}.path=null", f"{MULTI_TURN}.environment.path={code}"]
    rows = save_secrets(tmp_path / "rows.jsonl", environment=["Fails", "Works"])
    settings += [f"data.train_files={rows}", "data.val_files=null", f"{MULTI_TURN}.on_error=skip", "data.shuffle=false"]
    run = train(*settings, f"{MULTI_TURN}.num_workers=1", steps(1), *mode)
    assert len(run.responses()) == 32
    assert run.metrics[0]["episodes/skipped"] == 4 * run.metrics[0]["train/replaced_prompts"] >= 32


def test_prompts_whose_rewards_all_fail_are_replaced_up_to_a_share(train, code):
    settings = [f"{FUNCTION}={{path: {code}, name: fails_for}}", "reward={on_error: skip, num_workers: 1}"]
    settings += [*ahead("colocate_async", 3), steps(1)]
    run = train(*settings, f"{FUNCTION}.reward_kwargs.letters=abc")
    assert len(run.responses()) == 32
    assert run.metrics[0]["reward/skipped"] == 4 * run.metrics[0]["train/replaced_prompts"] > 0
    with pytest.raises(RewardError, match=r"past trainer\.max_skipped_share=0\.5\. Set reward\.on_error=fail"):
        train(*settings, f"{FUNCTION}.reward_kwargs.letters=abcdefg")


@pytest.mark.parametrize(
    ("reward", "place", "settings", "cause"),
    [("never_for_g", 0, DROP, "dropped as too stale"), ("constant_for_g", 31, [FILTER], "filtered")],
    ids=["drop", "filter"],
)
def test_one_epoch_trains_no_row_twice_and_ends_short_but_whole(reward, place, settings, cause, train, code, tmp_path):
    """One of 32 rows is lost, which shows only during the fourth step."""
    rows = list(itertools.product("abcdef", repeat=2))[:31]
    rows.insert(place, "gg")
    settings = [*settings, *ONE_EPOCH, f"data.train_files={save_rows(tmp_path / 'rows.jsonl', rows)}"]
    settings += [f"{FUNCTION}={{path: {code}, name: {reward}}}", "reward.num_workers=1", "data.max_response_length=6"]
    settings += ["trainer={save_freq: 99, test_freq: 99}", f"data.val_files={save_rows(tmp_path / 'val.jsonl', ['a'])}"]
    run = train(*settings)
    prompts = run.trained_prompts()
    assert len(prompts) == len(set(prompts)) == 24
    assert checkpoints(run) == [3] and "val-core/copy/acc/mean@1" in run.metrics[-1]
    (warning,) = run.events("warning")
    assert "ends after step 3 of 4" in warning["message"] and cause in warning["message"]
    train(*settings, folder=run.folder)
    assert not run.events("resume")
