"""Reads what a run left in its folder, and drives runs in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
ACTOR, ROLLOUT, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "actor_rollout_ref.model"
ENDLESS = "trainer.total_training_steps=100000"
VARIED = ("reward.custom_reward_function.name=varied", "data.max_response_length=6")
MODE = "trainer.v1.trainer_mode"
ASYNC_MODES = ("colocate_async", "separate_async")
# A background job or nohup hands these down as ignored.
WITH_DEFAULT_SIGNALS = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def ahead(mode, batches, rollout_workers=1):
    own = [f"{ROLLOUT}.nnodes=1", f"{ROLLOUT}.n_gpus_per_node={rollout_workers}"] * (mode == "separate_async")
    return [f"{MODE}={mode}", f"trainer.v1.{mode}.num_warmup_batches={batches}", *own]


@dataclass(frozen=True)
class Run:
    folder: Path

    def lines(self, name):
        path = self.folder / name
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    @property
    def metrics(self):
        return self.lines("metrics.jsonl")

    @property
    def failure(self):
        return json.loads((self.folder / "failure.json").read_text())

    @property
    def pids(self):
        return [worker["pid"] for worker in json.loads((self.folder / "workers.json").read_text())]

    def responses(self, step=1):
        return self.lines(f"rollouts/{step}.jsonl")

    def prompts(self, step):
        return list({line["uid"]: line["input"] for line in self.responses(step)}.values())

    def trained_prompts(self):
        return sorted(prompt for line in self.metrics if line["step"] for prompt in self.prompts(line["step"]))

    def events(self, kind):
        return [event for event in self.lines("events.jsonl") if event["kind"] == kind]

    def saved(self, step, role="actor"):
        """Every tensor of a checkpoint, whole."""
        import warnings

        import torch
        import torch.distributed.checkpoint as dcp

        path = self.folder / f"global_step_{step}" / role
        listed = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in listed.items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(tensors, checkpoint_id=path, no_dist=True)
        return tensors

    def weights(self, step, role="actor"):
        saved = self.saved(step, role)
        return {name.removeprefix("model."): tensor for name, tensor in saved.items() if name.startswith("model.")}

    def first_gradient(self, role="actor"):
        """After one update, AdamW's first moment is a tenth of the gradient."""
        return {
            name.removeprefix("optimizer.").removesuffix(".exp_avg"): tensor * 10
            for name, tensor in self.saved(1, role).items()
            if name.endswith(".exp_avg")
        }


def relative_gap(ours, expected):
    assert ours.keys() == expected.keys()
    error = sum((ours[name] - expected[name]).square().sum() for name in ours)
    return (error / sum(tensor.square().sum() for tensor in expected.values())).sqrt().item()


def wait_until(condition, timeout=180, explain=str):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {timeout} s.\n{explain()}"
        time.sleep(0.02)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def launched(overrides, log, env=None):
    """`python -m verl_lite.main_ppo` with its output in `log`. Whatever it leaves running is killed."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            [sys.executable, "-c", WITH_DEFAULT_SIGNALS, "-m", "verl_lite.main_ppo", *overrides],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            send(process_tree(process.pid), signal.SIGKILL)
            process.wait()


def send(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def process_tree(pid):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []
