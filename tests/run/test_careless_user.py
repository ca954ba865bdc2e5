"""Random launches of the real trainer, in folders that also hold the user's files and each other's."""

import json
import os
import random
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.runs import VARIED
from verl_lite import RefusedError, StoppedError
from verl_lite.run.files import checkpoints_in
from verl_lite.trainer.health import HealthCheck

USERS_NAMES = [
    *("config.yaml", "metrics.jsonl", "samples.jsonl", "events.jsonl", "workers.json", "failure.json", "notes.txt"),
    *("latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt", "rollouts/3.jsonl"),
    *(f"global_step_{step}/actor/notes.txt" for step in (1, 2, 3)),
]
LAUNCHES = ["start", "resume", "resume", "resume", "stop", "elsewhere", "val_only"]
# A run that goes on may renew these, where it wrote them.
RENEWED = ("workers.json", "latest_checkpointed_iteration.txt")


class Arena:
    """`own` is this test's own account of what each folder's present run wrote."""

    def __init__(self, root, seed, train):
        self.root, self.random, self.train = root, random.Random(seed), train
        self.own = {root / "a": set(), root / "b": set()}

    def files(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file() and path.name != ".holder"}

    def meddle(self, folder):
        action = self.random.choice(["write", "write", "copy", "link", "borrow", "nothing"])
        if action == "write":
            path = folder / self.random.choice(USERS_NAMES)
            if not path.exists() and (path.parent.exists() or "global" not in str(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"The user's {self.random.random()}\n")
                self.own[folder].discard(path.relative_to(folder))
        elif action in ("copy", "link") and folder.exists() and len(self.own) < 4:
            copy = self.root / f"copy{len(self.own)}"
            shutil.copytree(folder, copy, copy_function=os.link if action == "link" else shutil.copy2)
            self.own[copy] = set(self.own[folder])
        elif action == "borrow" and (theirs := self.checkpoint_outside(folder)) and not (folder / theirs.name).exists():
            shutil.copytree(theirs, folder / theirs.name)
            self.own[folder] = {path for path in self.own[folder] if path.parts[0] != theirs.name}

    def checkpoint_outside(self, folder):
        found = [path for other in self.own if other != folder for path in checkpoints_in(other).values()]
        return self.random.choice(found) if found else None

    def launch(self, folder, kind):
        step, newest = next(iter(checkpoints_in(folder).items()), (0, folder / "none"))
        settings = ["trainer.resume_mode=disable"] * (kind == "start") + ["trainer.val_only=true"] * (
            kind == "val_only"
        )
        if kind == "elsewhere" and (theirs := self.checkpoint_outside(folder)):
            settings = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={theirs}"]
            step = int(theirs.name.rpartition("_")[2])
        continues = not settings and Path(newest.name, "manifest.json") in self.own[folder]
        if self.random.random() < 0.25:
            settings.append(f"trainer.rollout_data_dir={self.root}/shared_dumps")
        settings += [f"trainer.total_training_steps={step * (kind != 'start') + 2}", "trainer.test_freq=2"]
        settings += ["trainer.save_freq=1", f"trainer.max_actor_ckpt_to_keep={self.random.choice([1, 2])}"]

        before, refused = self.files(), False
        with pytest.MonkeyPatch.context() as patch, suppress(StoppedError):
            if kind == "stop":
                patch.setattr(HealthCheck, "observe", lambda *_: signal.raise_signal(signal.SIGUSR1))
            try:
                self.train(*VARIED, "data.val_max_samples=2", *settings, folder=folder)
            except RefusedError:
                refused = True
        after = self.files()
        self.check(folder, before, after, self.own[folder] if continues and not refused else set())
        if not (refused or kind == "val_only"):
            written = {path for path in after if path.is_relative_to(folder) and before.get(path) != after[path]}
            self.own[folder] = (self.own[folder] if continues else set()) | {p.relative_to(folder) for p in written}
            self.own[folder] |= {Path(name) for name in RENEWED}
        return not refused

    def check(self, folder, before, after, own):
        reach = (folder, self.root / "shared_dumps")
        within = [content for path, content in after.items() if any(map(path.is_relative_to, reach))]
        lines = {line for content in within for line in content.splitlines()}
        for path, content in before.items():
            if not any(map(path.is_relative_to, reach)):
                assert after.get(path) == content, f"{path} was touched"
                continue
            name = path.relative_to(folder) if path.is_relative_to(folder) else None
            if name in own and (name.name in RENEWED or name.parts[0].startswith("global_step_")):
                continue
            missing = set(content.splitlines()) - lines
            if name in own and name == Path("metrics.jsonl"):  # A validation that a stop put off joins its step's line.
                records = [json.loads(line) for line in after[path].splitlines()]
                missing = {line for line in missing if not any(json.loads(line).items() <= r.items() for r in records)}
            is_log = path.suffix == ".jsonl" and not missing
            assert content in within or is_log, f"{path} was lost"


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_no_byte_of_another_run_or_of_the_user_is_lost(seed, train, tmp_path):
    arena, started = Arena(tmp_path, seed, train), 0
    for _ in range(12):
        for _ in range(3):
            arena.meddle(arena.random.choice(list(arena.own)))
        started += arena.launch(arena.random.choice(list(arena.own)), arena.random.choice(LAUNCHES))
    assert started >= 3  # Refusing everything would lose nothing either.
