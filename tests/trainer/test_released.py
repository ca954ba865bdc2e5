"""Synchronous training against the released commit itself."""

import subprocess

import pytest

from benchmarks.measure import RELEASED, TRAINER, checkout
from tests.runs import ACTOR, ROOT, VARIED, Run

SETTINGS = (
    *(*VARIED, "trainer.total_training_steps=3", "trainer.save_freq=3", "trainer.test_freq=3"),
    *("algorithm.filter_groups.enable=true", "data.gen_batch_size=6", "algorithm.adv_estimator=remax"),
    *(f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.shuffle=true", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.lr=1e-4"),
)


@pytest.mark.long
def test_three_steps_give_its_samples_its_weights_and_its_metrics(train, tiny, tmp_path):
    if subprocess.run(["git", "cat-file", "-e", RELEASED], cwd=ROOT).returncode:
        pytest.skip(f"This checkout's history lacks {RELEASED}")
    theirs, ours = Run(tmp_path / "run"), train(*SETTINGS)
    dumps = [
        f"trainer.rollout_data_dir={theirs.folder}/rollouts",
        f"trainer.validation_data_dir={theirs.folder}/validation",
    ]
    known_to_it = [one for one in tiny.overrides(theirs.folder, *SETTINGS, *dumps) if "save_last" not in one]
    subprocess.run([*TRAINER, *known_to_it], cwd=checkout(RELEASED, tmp_path), check=True)
    assert not (theirs.folder / "written_files.jsonl").exists()  # Only later code writes it.
    for name in ("rollouts/1.jsonl", "rollouts/2.jsonl", "rollouts/3.jsonl", "validation/3.jsonl"):
        for line, expected in zip(ours.lines(name), theirs.lines(name), strict=True):
            assert {field: line[field] for field in expected} == expected
    weights = ours.weights(3)
    assert max((weights[name] - weight).abs().max() for name, weight in theirs.weights(3).items()) < 1e-5
    for line, expected in zip(ours.metrics, theirs.metrics, strict=True):
        results = {name: value for name, value in expected.items() if not name.startswith(("timing_s", "perf"))}
        assert line.keys() >= expected.keys()
        assert {name: line[name] for name in results} == pytest.approx(results, rel=1e-3, abs=1e-4)
