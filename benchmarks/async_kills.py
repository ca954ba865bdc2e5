"""Kills the driver, a trainer or a rollout worker of a `separate_async` run, and then accounts for every prompt."""

import json
import os
import random
import signal
import time
from collections import Counter
from itertools import product

from benchmarks.measure import run_parts
from tests.runs import ENDLESS, MODEL, ROLLOUT, Run, ahead, alive, launched, wait_until
from tests.tiny import Tiny
from verl_lite.data.sampler import PromptSampler
from verl_lite.run.files import checkpoints_in

BATCH = 8
SETTINGS = (
    *(ENDLESS, *ahead("separate_async", 3), "trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1"),
    *("reward.custom_reward_function.name=slow_for_g", f"{MODEL}.external_lib=benchmarks.marked_sync"),
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=0.02",
)


def kills(folder, count=20):
    """One run, resumed after each kill that ends it. Every second launch may restart or replace its workers."""
    tiny, run, draw = Tiny.create(folder / "tiny"), Run(folder / "run"), random.Random(0)
    plan = list(product(("driver", "trainer", "rollout"), ("any time", "a sync", "a save"))) * 3
    draw.shuffle(plan)
    plan, results, launches = plan[:count], [], 0
    overrides = tiny.overrides(run.folder, *SETTINGS, f"trainer.rollout_data_dir={run.folder}/rollouts")
    while len(results) < count:
        restarts, launches = 9 * (launches % 2), launches + 1
        with launched([*overrides, f"trainer.max_restarts={restarts}"], folder / "log") as process:
            while len(results) < count and process.poll() is None:
                results.append(kill(run, process, *plan[len(results)], draw, bool(restarts)))
                print(*plan[len(results) - 1], results[-1], sep=", ", flush=True)
    with launched(overrides, folder / "log") as process:
        wait_for_steps(run, process)
        process.terminate()
        process.wait(60)
    print(f"{sum(results)} of {count} kills were named rightly, or for the driver left no worker behind.")
    account_for_prompts(run, tiny)


def wait_for_steps(run, process):
    steps = len(run.metrics)
    wait_until(lambda: len(run.metrics) > steps + 2 or process.poll() is not None)
    assert process.poll() is None, (run.folder.parent / "log").read_text()


def kill(run, process, victim, moment, draw, restarts):
    (run.folder / "syncing").unlink(missing_ok=True)
    wait_for_steps(run, process)
    workers, earlier = run.pids, len(run.events("restart"))
    pid = dict(zip(("driver", "trainer", "rollout"), (process.pid, *workers), strict=True))[victim]
    time.sleep(draw.uniform(0, 1))
    while moment != "any time" and not any(run.folder.glob("syncing" if moment == "a sync" else ".unfinished*")):
        time.sleep(draw.uniform(0, 0.02))
    os.kill(pid, signal.SIGKILL)
    if victim != "driver" and restarts:
        (event,) = wait_until(lambda: run.events("restart")[earlier:])
        return f"(died): group {victim}, rank 0," in event["message"] and f"pid {pid}" in event["message"]
    code = process.wait(60)
    wait_until(lambda: not any(map(alive, workers)), 20)
    return victim == "driver" or (code, *map(run.failure.get, ("kind", "group", "pid"))) == (3, "died", victim, pid)


def account_for_prompts(run, tiny):
    """The responses that were written, and the last checkpoint's pending prompts, against the order of the data."""
    last, checkpoint = next(iter(checkpoints_in(run.folder).items()))
    pending = json.loads((checkpoint / "manifest.json").read_text())["state"]["pending"]
    prompts = [row["prompt"] for row in Run(tiny.folder).lines("train.jsonl")]
    sampler = PromptSampler(len(prompts), shuffle=True, seed=1)
    drawn = Counter(prompts[row] for _ in range(last + len(pending) // BATCH) for row in sampler.take(BATCH))
    seen = Counter(run.trained_prompts()) + Counter(prompts[row] for row, *_ in pending)
    unwritten = sum(not run.responses(step) for step in range(1, last + 1))
    print(f"{last} steps drew {drawn.total()} prompts. Repeated: {(seen - drawn).total()}.", end=" ")
    print(f"Lost: {(drawn - seen).total() - BATCH * unwritten}. Steps saved but killed before their dump: {unwritten}.")


if __name__ == "__main__":
    run_parts([kills], __doc__)
