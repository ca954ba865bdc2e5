"""Dead, hung and slow workers where the rollout has a group of its own."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch

from tests.planted import plant
from tests.runs import MODEL, ROLLOUT, VARIED, Run, ahead, alive, wait_until
from verl_lite import RewardError, RunFailedError, WorkerError
from verl_lite.workers import link

pytestmark = pytest.mark.long

SEPARATE = (*VARIED, *ahead("separate_async", 2), f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=0.1")
ONE_EPOCH = ("trainer.total_training_steps=null", "trainer.total_epochs=1", "data.train_max_samples=48")
IMPATIENT = "watchdog.stall_timeout_s=5"


@pytest.fixture(scope="module")
def train(train):
    return partial(train, on_ray=True)


def blamed(folder):
    return [Run(folder).failure[key] for key in ("kind", "group", "rank", "method")]


@pytest.fixture(scope="module")
def epoch(train):
    return train(*ONE_EPOCH).trained_prompts()


def test_a_dead_rollout_ends_the_run_in_the_middle_of_an_update(train, epoch, tmp_path):
    run, settings = Run(tmp_path), [*SEPARATE, *ONE_EPOCH, "trainer.save_freq=1"]

    def kill_the_rollout():
        wait_until(lambda: '"times": 0' in (tmp_path / "plant.json").read_text())
        os.kill(run.pids[-1], signal.SIGKILL)

    stuck_update = plant(tmp_path, "sleep", call=3)
    threading.Thread(target=kill_the_rollout, daemon=True).start()
    with pytest.raises(WorkerError, match=r"\(died\): group rollout, rank 0"):
        train(*settings, stuck_update, folder=tmp_path)
    assert (run.failure["pid"], run.failure["step"]) == (run.pids[-1], 3)
    wait_until(lambda: not any(map(alive, run.pids)), 20)
    assert train(*settings, folder=tmp_path).trained_prompts() == epoch


def test_lost_rollout_workers_are_replaced_and_the_trainer_keeps_its_state(train, epoch, tmp_path):
    """The rollout dies halfway through a sync, in which the other trainer rank waits to gather."""
    settings = [*SEPARATE, *ONE_EPOCH, "trainer.max_restarts=1"]
    trainers = train(workers=2).pids
    run = train(*settings, plant(tmp_path, "kill", "received bucket", call=22), workers=2, folder=tmp_path)
    (restart,) = run.events("restart")
    assert "group rollout" in restart["message"] and "Replacing the rollout" in restart["message"]
    assert restart["step"] > 1 and run.pids[:2] == trainers and len(run.events("start")) == 1
    assert run.trained_prompts() == epoch and not (tmp_path / "failure.json").exists()


def test_a_trainer_that_dies_during_a_sync_is_named_and_not_the_rollout(train, tmp_path):
    with pytest.raises(WorkerError):
        train(*SEPARATE, plant(tmp_path, "kill", "sent bucket", call=12), folder=tmp_path)
    assert blamed(tmp_path) == ["died", "trainer", 0, "weight_sender.send"]


def test_a_trainer_that_waits_for_a_hung_rollout_says_so(train, tmp_path):
    with pytest.raises(WorkerError):
        train(*SEPARATE, IMPATIENT, plant(tmp_path, "sleep", "decode", call=12), folder=tmp_path, fresh=True)
    assert blamed(tmp_path) == ["stalled", "rollout", 0, "rollout.generate"]


def test_a_sync_that_hangs_before_the_first_step_names_the_absent_rank(train, tmp_path):
    settings = [*SEPARATE, f"{ROLLOUT}.n_gpus_per_node=2"]
    with pytest.raises(WorkerError, match="The others wait for rank 1"):
        train(*settings, IMPATIENT, plant(tmp_path, "sleep", "receive", call=2, rank=1), folder=tmp_path, fresh=True)
    assert blamed(tmp_path) == ["stalled", "rollout", 1, "rollout.update_weights"]


def test_a_slow_rollout_is_no_failure_and_it_hides_no_stall_of_the_driver(train, tmp_path):
    """A step waits 6 s for its tokens. At step 2 the estimator hangs, while the rollout has long work ahead."""
    slow = plant(tmp_path, "slow", "decode", call=9, times=40)
    (tmp_path / "both.py").write_text("import tests.planted, tests.trainer.unruly")
    settings = [*SEPARATE, IMPATIENT, f"{ROLLOUT}.ignore_eos=true", f"{ROLLOUT}.max_num_seqs=32", slow]
    settings += [f"{MODEL}.external_lib=both", "algorithm.adv_estimator=sleeps", "trainer.total_training_steps=99"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunFailedError, match="Stack of the driver"):
        patch.syspath_prepend(tmp_path)
        train(*settings, *ahead("separate_async", 7), folder=tmp_path, fresh=True)
    assert Run(tmp_path).metrics[0]["timing_s/gen"] > 5
    assert '"times": 0' not in (tmp_path / "plant.json").read_text()


def test_a_reward_that_fails_ahead_of_training_costs_no_checkpoint(train, tmp_path):
    """The slow prompts' rewards raise as soon as the first save has begun."""
    (tmp_path / "late.py").write_text(
        "import asyncio, pathlib\n"
        "async def compute_score(ground_truth):\n"
        "    while ground_truth == 'g' and not any(pathlib.Path(__file__).parent.glob('.unfinished*')):\n"
        "        await asyncio.sleep(0.01)\n"
        "    return 1 / (ground_truth != 'g')\n"
    )
    settings = [f"reward.custom_reward_function.path={tmp_path}/late.py", plant(tmp_path, "slow", "save")]
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        train(*settings, *ahead("colocate_async", 3), *ONE_EPOCH, "trainer.save_freq=1", folder=tmp_path)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "1"


def test_the_trainer_gives_up_a_link_whose_other_end_goes_silent(monkeypatch):
    monkeypatch.setattr(link, "SILENT_STORE_LIMIT_S", 1)
    script = (
        "import os, signal; from verl_lite.workers.link import open_store\n"
        "store, (_, port) = open_store('127.0.0.1'); print(port, flush=True)\n"
        "store.wait(['trainer']); os.kill(os.getpid(), signal.SIGSTOP)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as rollout:
        try:
            with pytest.raises(RuntimeError, match="has not answered for 1 s"):
                link.Link(("127.0.0.1", int(rollout.stdout.readline())), 0, 2, torch.device("cpu"))
        finally:
            rollout.kill()
