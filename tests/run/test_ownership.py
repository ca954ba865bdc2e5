"""A run deletes and overwrites only what it wrote."""

import json
import logging
import os
import shutil

import pytest
import yaml

from tests.runs import ACTOR, MODEL, VARIED, Run
from tests.trainer.test_checkpoints import FIXTURE, PPO, SAVING, checkpoints, steps
from verl_lite import CheckpointError, ConfigError, RewardError, WorkerError, load_config
from verl_lite.cli.main import main
from verl_lite.episodes.collector import Collector
from verl_lite.preflight import run_preflight
from verl_lite.run.ledger import Ledger

KEEP_ONE = "trainer.max_actor_ckpt_to_keep=1"
SCORE = "val-core/copy/acc/mean@1"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def set_aside(folder, name):
    return sorted(folder.glob(f"superseded/*/{name}"))


def resume_from(checkpoint):
    return "trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"


@pytest.fixture(scope="module")
def original(train):
    return train(*SAVING, steps(2), "trainer.test_freq=2", "trainer.logger=[file]")


@pytest.fixture
def copy(original, tmp_path):
    return Run(shutil.copytree(original.folder, tmp_path / "copy"))


def test_resuming_from_another_runs_checkpoint_sets_this_folders_run_aside(train, original, tmp_path):
    train(*SAVING, steps(1), "trainer.seed=7", folder=tmp_path)
    before, theirs = contents(tmp_path), contents(original.folder)
    run = train(*SAVING, steps(3), KEEP_ONE, *resume_from(original.folder / "global_step_2"), folder=tmp_path)
    assert checkpoints(run) == [3] and [line["step"] for line in run.metrics] == [2, 3]
    (attic,) = (tmp_path / "superseded").iterdir()
    assert all(contents(attic)[name] == before[name] for name in before if name.startswith(("global", "metrics")))
    assert contents(original.folder) == theirs


def test_a_checkpoint_that_was_put_into_the_folder_is_never_pruned(train, original, tmp_path):
    train(*SAVING, steps(1), "trainer.seed=7", folder=tmp_path)
    shutil.copytree(original.folder / "global_step_2", tmp_path / "global_step_2")
    run = train(*SAVING, steps(4), KEEP_ONE, folder=tmp_path)
    assert checkpoints(run) == [2, 4] and [line["step"] for line in run.metrics] == [2, 3, 4]
    assert len(set_aside(tmp_path, "global_step_1")) == 1


@pytest.mark.parametrize("removal", [(steps(3), KEEP_ONE), (steps(1), "trainer.resume_mode=disable")])
def test_a_checkpoint_that_was_removed_and_then_put_back_is_never_pruned(removal, train, tmp_path):
    saved = train(*SAVING, steps(2), folder=tmp_path / "run").folder / "global_step_2"
    backup = shutil.copytree(saved, tmp_path / "backup")
    train(*SAVING, *removal, folder=saved.parent)
    shutil.copytree(backup, saved)
    assert checkpoints(train(*SAVING, steps(4), KEEP_ONE, folder=saved.parent)) == [2, 4]
    assert contents(saved) == contents(backup)


def test_pruning_keeps_what_the_user_put_in_a_checkpoint_and_follows_no_link(train, tmp_path):
    folder = train(*SAVING, steps(3), folder=tmp_path / "run").folder
    (folder / "global_step_1" / "actor" / "notes.txt").write_text("mine")
    (folder / "global_step_1" / "actor" / "huggingface" / "config.json").write_text("edited")
    (folder / "global_step_2").symlink_to((folder / "global_step_2").rename(tmp_path / "archive"))
    archived = contents(tmp_path / "archive")
    assert checkpoints(train(*SAVING, steps(4), KEEP_ONE, folder=folder)) == [2, 4]
    assert sorted(contents(set_aside(folder, "global_step_1")[0]).values()) == [b"edited", b"mine"]
    assert contents(tmp_path / "archive") == archived


def test_the_users_files_under_our_names_are_set_aside(train, tmp_path):
    names = ["config.yaml", "metrics.jsonl", "events.jsonl", "workers.json", "failure.json", "file_logger.jsonl"]
    for name in names:
        (tmp_path / name).write_text(f"my {name}")
    run = train(*VARIED, "trainer.logger=[file]", folder=tmp_path)
    assert [set_aside(tmp_path, name)[0].read_text() for name in names] == [f"my {name}" for name in names]
    assert len(run.metrics) == len(run.lines("file_logger.jsonl")) == 2


def test_starting_again_mixes_no_dumps_and_the_earlier_run_can_go_on_where_it_was_put(train, copy):
    first = copy.metrics
    train(*SAVING, steps(1), "trainer.resume_mode=disable", folder=copy.folder)
    assert [path.name for path in (copy.folder / "rollouts").glob("*.jsonl")] == ["1.jsonl"]
    assert len(set_aside(copy.folder / "rollouts", "*.jsonl")) == 2
    (attic,) = (copy.folder / "superseded").iterdir()
    assert train(*SAVING, steps(3), folder=attic).metrics[:2] == first


@pytest.mark.parametrize("copy_file", [os.link, os.symlink])
def test_training_in_a_copy_made_of_links_leaves_the_original(copy_file, train, original, tmp_path):
    before = contents(original.folder)
    shutil.copytree(original.folder, tmp_path / "copy", copy_function=copy_file)
    run = train(*SAVING, steps(3), KEEP_ONE, "trainer.logger=[file]", folder=tmp_path / "copy")
    assert checkpoints(run) == [3] and [line["step"] for line in run.metrics] == [1, 2, 3]
    assert contents(original.folder) == before


def test_dumps_outside_the_folder_follow_a_move_and_not_a_copy(train, tmp_path):
    outside = f"trainer.rollout_data_dir={tmp_path}/dumps"
    train(*SAVING, steps(1), outside, folder=tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    with pytest.raises(ConfigError, match=r"holds 1\.jsonl, which no run in this run folder wrote"):
        train(*SAVING, outside, folder=tmp_path / "copy")
    train(*SAVING, outside, folder=(tmp_path / "first").rename(tmp_path / "moved"))
    assert sorted(contents(tmp_path / "dumps")) == ["1.jsonl", "2.jsonl"]


def test_dumps_are_refused_among_data_and_in_one_folder_for_both(tiny, copy, tmp_path):
    def check(folder, *overrides):
        run_preflight(load_config(tiny.overrides(folder, *overrides)))

    shutil.copy(tiny.folder / "train.jsonl", tmp_path / "1.jsonl")
    with pytest.raises(ConfigError, match=r"rollout_data_dir=.* holds 1\.jsonl, which this run reads as data"):
        check(tmp_path / "run", f"trainer.rollout_data_dir={tmp_path}", f"data.train_files={tmp_path}/1.jsonl")
    (tmp_path / "link").symlink_to(copy.folder / "rollouts")
    both = [f"trainer.rollout_data_dir={copy.folder}/rollouts", f"trainer.validation_data_dir={tmp_path}/link"]
    with pytest.raises(ConfigError, match="are one folder"):
        check(copy.folder, *both, "trainer.test_freq=1")


def test_a_dump_that_another_run_writes_meanwhile_stays(train, tmp_path, monkeypatch, caplog):
    def take(*arguments, take=Collector.take):
        (tmp_path / "rollouts").mkdir()
        (tmp_path / "rollouts" / "1.jsonl").write_text("theirs")
        return take(*arguments)

    monkeypatch.setattr(Collector, "take", take)
    run = train(*VARIED, steps(1), folder=tmp_path)
    (ours,) = (tmp_path / "rollouts").glob("1.*.jsonl")
    assert (tmp_path / "rollouts" / "1.jsonl").read_text() == "theirs" and len(run.lines(ours)) == 32
    assert ours.name in caplog.text


def test_a_released_folder_is_adopted_only_by_resuming_from_its_own_checkpoint(train, tmp_path):
    own = [
        *SAVING,
        *PPO,
        f"{MODEL}.path={FIXTURE}/model",
        f"data.train_files={FIXTURE}/train.jsonl",
        steps(3),
        KEEP_ONE,
    ]
    for name, resume in {"own": (), "other": resume_from(FIXTURE / "run" / "global_step_2")}.items():
        folder = shutil.copytree(FIXTURE / "run", tmp_path / name)
        trainer = {"default_local_dir": "/gone", "rollout_data_dir": "/gone/rollouts", "validation_data_dir": None}
        (folder / "config.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
        (folder / "rollouts").mkdir()
        (folder / "rollouts" / "2.jsonl").write_text('{"uid": 0, "step": 2, "prompt_ids": [], "response_ids": []}\n')
        run = train(*own, *resume, folder=folder)
        assert checkpoints(run) == [3] and (folder / "rollouts" / "2.jsonl").exists() == (not resume)
        assert len(set_aside(folder, "global_step_2")) == bool(resume) and len(run.metrics) == 3 - bool(resume)


@pytest.mark.parametrize("bring", [shutil.copytree, os.symlink])
def test_a_released_checkpoint_from_elsewhere_does_not_adopt_a_released_folder(bring, tmp_path):
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    bring(FIXTURE / "run" / "global_step_2", folder / "global_step_20")
    ledger = Ledger(folder)
    assert not ledger.continue_from(folder / "global_step_20") and not ledger.owns(folder / "global_step_2")
    assert ledger.continue_from(folder / "global_step_2") and not ledger.owns(folder / "global_step_20")


def test_a_released_checkpoint_resumes_on_a_table_that_is_now_read_otherwise(train, tmp_path, caplog):
    (table := tmp_path / "train.csv").write_bytes(b"prompt,data_source\n" + b'"a\nb >",one\n' * 8)
    settings = [*VARIED, f"data.train_files={table}", "trainer.save_freq=1"]
    manifest = train(*settings, steps(1), folder=tmp_path / "run").folder / "global_step_1" / "manifest.json"
    table.write_bytes(table.read_bytes().replace(b"one", b"two"))
    with pytest.raises(CheckpointError, match="dataset"):
        train(*settings, folder=tmp_path / "run")
    content = json.loads(manifest.read_text())
    del content["state"]["run"], content["state"]["version"]
    manifest.write_text(json.dumps(content))
    assert train(*settings, folder=tmp_path / "run").metrics[-1]["step"] == 2 and "misread" in caplog.text


def test_a_large_file_that_the_user_changed_in_a_checkpoint_is_kept_though_its_size_is_the_same(copy):
    shard = max((copy.folder / "global_step_2" / "actor").glob("*.distcp"), key=lambda path: path.stat().st_size)
    shard.write_bytes(theirs := bytes(shard.stat().st_size))
    (ledger := Ledger(copy.folder)).continue_from(copy.folder / "global_step_2")
    ledger.delete_checkpoint(copy.folder / "global_step_2")
    (kept,) = set_aside(copy.folder, "global_step_2/actor/*")
    assert kept.read_bytes() == theirs and len(theirs) > 1 << 20


def test_a_step_is_saved_before_its_validation_and_a_resume_makes_that_up(train, original, tmp_path, monkeypatch):
    settings = [*SAVING, "trainer.save_freq=2", "trainer.test_freq=2", f"trainer.best_checkpoint_metric='{SCORE}'"]
    with monkeypatch.context() as patch, pytest.raises(WorkerError):
        patch.setattr(Collector, "validate", lambda collector, _: collector._trainers["rollout"].update_weights())
        train(*settings, folder=tmp_path)
    assert checkpoints(Run(tmp_path)) == [2]
    run = train(*settings, folder=tmp_path)
    assert [line["step"] for line in run.metrics] == [1, 2] and run.metrics[1][SCORE] == original.metrics[1][SCORE]
    assert (tmp_path / "best_checkpointed_iteration.txt").read_text() == "2"


@pytest.mark.parametrize(
    "name", ["val-core/copy/acc/mean@2", "val-core/cpy/acc/mean@1", "val-core/copy/ac/mean@1", "acc"]
)
def test_a_mistyped_best_metric_is_refused_with_the_likely_name(name, tiny, tmp_path):
    overrides = tiny.overrides(tmp_path, "trainer.test_freq=1", f"trainer.best_checkpoint_metric='{name}'")
    with pytest.raises(ConfigError, match=f"best_checkpoint_metric='{SCORE}'"):
        run_preflight(load_config(overrides))


def test_a_best_metric_that_only_a_validation_can_check_costs_no_step(train, tmp_path):
    settings = [*VARIED, "trainer.test_freq=2", steps(4)]
    with pytest.raises(ConfigError, match=r"is none of: .*Saved .*global_step_2"):
        train(*settings, "trainer.best_checkpoint_metric='val-aux/copy/typo/mean@1'", folder=tmp_path)
    run = train(*settings, f"trainer.best_checkpoint_metric='{SCORE}'", folder=tmp_path)
    assert [SCORE in line for line in run.metrics] == [False, True] * 2


def test_a_resume_says_what_changed_and_keeps_the_earlier_config(train, copy, caplog):
    caplog.set_level(logging.INFO, "verl_lite")
    earlier = (copy.folder / "config.yaml").read_text()
    train(*SAVING, steps(2), f"{ACTOR}.optim.lr=0.5", folder=copy.folder)
    assert f"{ACTOR}.optim.lr: 0.001 -> 0.5" in caplog.text and "already at the last step" in caplog.text
    train(*SAVING, steps(3), "algorithm.adv_estimator=rloo", folder=copy.folder)
    assert "algorithm.adv_estimator: grpo -> rloo" in caplog.text and "data.train_files" not in caplog.text
    assert [path.read_text() for path in set_aside(copy.folder, "config.yaml")] == [earlier]


def test_another_best_metric_starts_afresh_and_the_earlier_best_stays(train, tmp_path):
    best = [*VARIED, KEEP_ONE, "trainer.test_freq=1", f"trainer.best_checkpoint_metric='{SCORE}'"]
    train(*best, steps(1), folder=tmp_path)
    run = train(*best, steps(2), "trainer.best_checkpoint_mode=min", folder=tmp_path)
    assert checkpoints(run) == [1, 2] and (tmp_path / "best_checkpointed_iteration.txt").read_text() == "2"


def test_val_only_is_kept_apart_from_the_training_record(train, tiny, copy):
    (copy.folder / "failure.json").write_text("{}")
    before = contents(copy.folder)
    train(*SAVING, "trainer.val_only=true", f"data.val_files={tiny.folder}/uneven.jsonl", folder=copy.folder)
    after = contents(copy.folder)
    assert {name for name in before if after[name] != before[name]} <= {"written_files.jsonl", ".holder"}
    (evaluation,) = map(Run, (copy.folder / "evaluations").iterdir())
    assert evaluation.metrics[0]["step"] == 2 and evaluation.metrics[0][SCORE] != copy.metrics[1][SCORE]
    assert "uneven.jsonl" in (evaluation.folder / "config.yaml").read_text()
    assert [len(copy.lines(path)) for path in copy.folder.glob("validation/2.*.jsonl")] == [40]


def test_val_only_in_a_folder_of_its_own_shows_the_latest_result(train, tmp_path):
    for rows in (5, 7):
        run = train("trainer.val_only=true", f"data.val_max_samples={rows}", folder=tmp_path)
        assert len(run.metrics) == 1 and len(run.lines("validation/0.jsonl")) == rows
    assert len(set_aside(tmp_path, "metrics.jsonl")) == 1


def test_a_failure_of_an_earlier_launch_is_kept(train, tmp_path):
    (tmp_path / "bad.py").write_text("def compute_score(solution_str): raise ValueError('first')")
    with pytest.raises(RewardError):
        train(f"reward.custom_reward_function.path={tmp_path}/bad.py", folder=tmp_path)
    train(steps(1), folder=tmp_path)
    assert "first" in json.loads(set_aside(tmp_path, "failure.json")[0].read_text())["message"]
    assert not (tmp_path / "failure.json").exists()


def test_keeping_0_checkpoints_keeps_all(train, copy):
    assert checkpoints(train(*SAVING, steps(3), "trainer.max_actor_ckpt_to_keep=0", folder=copy.folder)) == [1, 2, 3]


def test_an_export_follows_the_umask(original, tmp_path):
    previous = os.umask(0o027)
    try:
        assert main(["export", str(original.folder), "--out", f"{tmp_path}/out"]) == 0
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}


def test_a_moved_folder_continues_its_mlflow_run_and_a_copy_starts_its_own(train, tmp_path):
    pytest.importorskip("mlflow")
    first = train(*SAVING, steps(1), "trainer.logger=[mlflow]", folder=tmp_path / "first").folder
    run_id = (first / "mlflow_run_id.txt").read_text()
    copy = train(*SAVING, "trainer.logger=[mlflow]", folder=shutil.copytree(first, tmp_path / "copy")).folder
    moved = train(*SAVING, "trainer.logger=[mlflow]", folder=first.rename(tmp_path / "moved")).folder
    assert (copy / "mlflow_run_id.txt").read_text() != run_id == (moved / "mlflow_run_id.txt").read_text()


def test_a_report_replaces_only_an_earlier_report(copy):
    (copy.folder / "report.html").write_text("mine")
    assert [main(["report", str(copy.folder)]) for _ in range(2)] == [0, 0]
    assert [path.read_text() for path in set_aside(copy.folder, "report.html")] == ["mine"]


def test_no_file_but_a_private_config_holds_a_secret(train, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "from-the-environment")
    (tmp_path / "judge.py").write_text(
        "import pathlib\n"
        "def compute_score(solution_str, api_key, password):\n"
        "    assert (len(api_key), len(password)) == (20, 11)\n"
        f"    if pathlib.Path('{tmp_path}/run/global_step_1').exists(): raise ValueError(api_key + ' ' + password)\n"
        "    return {'score': len(solution_str), 'sent': api_key + ' ' + password}\n"
    )
    function = "reward.custom_reward_function"
    secrets = [f"{function}.reward_kwargs.{pair}" for pair in ("api_key=${oc.env:JUDGE_KEY}", "password=written-out")]
    with pytest.raises(RewardError, match=r"JUDGE_KEY} \*\*\*"):
        train(f"{function}.path={tmp_path}/judge.py", *secrets, "trainer.save_freq=1", folder=tmp_path / "run")
    assert main(["report", f"{tmp_path}/run"]) == 0
    written = contents(tmp_path / "run")
    assert {"failure.json", "rollouts/1.jsonl", "global_step_1/manifest.json"} <= written.keys()
    assert [name for name in written if b"written-out" in written[name]] == ["config.yaml"]
    assert not any(b"from-the-environment" in content for content in written.values())
    assert (tmp_path / "run" / "config.yaml").stat().st_mode & 0o777 == 0o600
