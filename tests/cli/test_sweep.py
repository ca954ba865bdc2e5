import csv
import json
import re
import shutil
import signal

import pytest
import yaml

from tests.runs import ACTOR, VARIED, Run, launched, wait_until
from verl_lite.cli import main as cli
from verl_lite.cli import train
from verl_lite.cli.sweep import plan_sweep
from verl_lite.cli.sweep.naming import run_name
from verl_lite.errors import ClusterError, ConfigError

LR = f"{ACTOR}.optim.lr"
KWARGS = "reward.custom_reward_function.reward_kwargs"
REWARD = """
import os, time, zlib

def compute_score(solution_str, kind, gate):
    if kind == "broken":
        raise ValueError("this reward is broken")
    if kind == "gated":
        open(gate + ".reached", "w").close()
        while not os.path.exists(gate):
            time.sleep(0.02)
    return zlib.crc32(solution_str.encode()) % 100 / 100
"""


@pytest.fixture
def plan(tmp_path):
    def planned(*overrides, config_name="ppo_trainer", config_path=None):
        return plan_sweep([f"trainer.default_local_dir={tmp_path}/sweep", *overrides], config_name, config_path)

    return planned


def leave(sweep, *kinds, checkpoint=False):
    """Record a launch of each run that had work, with the events and the checkpoint that a run would leave."""
    with sweep.folder.held([run.folder for run in sweep.runs]):
        for run in (run for run in sweep.runs if run.action.trains):
            sweep.folder.note_launch(run.folder, run.values, run.settings)
            (run.folder / "global_step_2" if checkpoint else run.folder).mkdir(parents=True, exist_ok=True)
            with (run.folder / "events.jsonl").open("a") as events:
                events.writelines(json.dumps({"kind": kind}) + "\n" for kind in kinds)


def actions(sweep):
    return {run.name: run.action.description for run in sweep.runs}


@pytest.mark.long
def test_a_sweep_stops_on_a_signal_goes_on_and_outlives_a_failure(tiny, tmp_path):
    root, gate, log = tmp_path / "sweep", tmp_path / "gate", tmp_path / "log"
    (tmp_path / "reward.py").write_text(REWARD)
    (root / "sweep.csv").parent.mkdir()
    (root / "sweep.csv").write_text("mine")
    reward = [f"reward.custom_reward_function.path={tmp_path}/reward.py", f"+{KWARGS}.gate={gate}"]
    common = ["-m", *tiny.overrides(root, VARIED[1], *reward, f"trainer.rollout_data_dir={tmp_path}/dumps")]

    def table():
        return {row["run"]: row for row in csv.DictReader((root / "sweep.csv").open())}

    with launched([*common, f"+{KWARGS}.kind=gated,broken"], log) as process:
        wait_until(lambda: gate.with_suffix(".reached").exists() or process.poll(), 400, log.read_text)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: "saving after this step" in log.read_text(), 30, log.read_text)
        gate.touch()
        assert process.wait(120) == 143, log.read_text()
    statuses = {name: (row["status"], row["steps"]) for name, row in table().items()}
    assert statuses == {"kind-gated": ("stopped", "1"), "kind-broken": ("not started", "")}
    assert [path.read_text() for path in root.glob("superseded/*/sweep.csv")] == ["mine"]

    with launched([*common, f"+{KWARGS}.kind=broken,gated"], log) as process:
        assert process.wait(400) == 3, log.read_text()
    assert [row["status"] for row in table().values()] == ["failed", "finished"]
    assert "this reward is broken" in Run(root / "kind-broken").failure["message"]
    run = Run(root / "kind-gated")
    assert [line["step"] for line in run.metrics] == [1, 2] and run.events("resume")[0]["message"] == "From step 1"
    assert float(table()["kind-gated"]["critic/score/mean"]) == run.metrics[-1]["critic/score/mean"]
    assert re.search(r"^kind-gated +gated +finished +2 ", log.read_text(), re.MULTILINE)
    assert sorted(path.name for path in (tmp_path / "dumps/kind-gated").iterdir()) == ["1.jsonl", "2.jsonl"]
    assert "all 4 responses to one prompt" in (root / "report.html").read_text()

    events = run.lines("events.jsonl")
    assert train.main([*common, f"+{KWARGS}.kind=choice(gated)"]) == 0
    assert run.lines("events.jsonl") == events and len(list(root.glob("superseded/*/*"))) == 1


def test_one_refusal_lists_the_runs_that_break_a_rule_or_fail_the_preflight(tiny, tmp_path, capsys):
    sweep = [f"{LR}=1e-3,-1", f"data.train_files={tiny.folder}/train.jsonl,{tmp_path}/absent.jsonl"]
    assert cli.main(["check", "-m", *tiny.overrides(tmp_path / "sweep", *sweep)]) == 2
    error = capsys.readouterr().err
    assert "3 of the sweep's 4 runs cannot start" in error and error.count("-1 is not valid") == 1
    assert error.count(f"{LR}=-1 data.train_files=") == 2 and error.count(f"{LR}=0.001 data.train_files=") == 1
    assert f"{LR}=0.001 data.train_files={tmp_path}/absent.jsonl\n    " in error
    assert train.main(["-m", *tiny.overrides(tmp_path / "sweep", f"{LR}=-1,-2")]) == 2
    assert not (tmp_path / "sweep").exists()


def test_check_and_cfg_show_each_run_and_a_sweep_needs_its_flag(tmp_path, capsys):
    sweep = [f"trainer.default_local_dir={tmp_path}/sweep", "trainer.seed=range(1,3)"]
    assert cli.main(["check", "--multirun", "--config-only", "--json", *sweep]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["folder"], run["values"]) for run in runs] == [
        (f"{tmp_path}/sweep/seed-{seed}", {"trainer.seed": str(seed)}) for seed in (1, 2)
    ]
    assert train.main(["-m", "--cfg", "job", *sweep]) == 0
    assert [tree["trainer"]["seed"] for tree in yaml.safe_load_all(capsys.readouterr().out)] == [1, 2]
    assert train.main(sweep) == 2 and "--multirun" in capsys.readouterr().err


def test_hydras_syntax_with_lists_bounds_and_later_overrides(plan):
    bounds = "algorithm.rollout_correction.rollout_is_threshold"
    sweep = plan(
        "trainer.logger=[console],[console,file]",
        "trainer.seed=choice(3,3,4)",
        "trainer.nnodes=1,2",
        "trainer.nnodes=1",
    )
    found = [(run.config.trainer.logger, run.config.trainer.seed) for run in sweep.runs]
    assert found == [(["console"], 3), (["console"], 4), (["console", "file"], 3), (["console", "file"], 4)]
    for overrides in ([f"{bounds}=0.5_2,0.5_3"], [f"{bounds}=0.5_2", "trainer.seed=1,2"]):
        assert plan(*overrides).runs[0].config.algorithm.rollout_correction.rollout_is_threshold == "0.5_2"


@pytest.mark.parametrize("choices", ["small,large", "glob(*)"])
def test_config_groups(plan, tmp_path, choices):
    (tmp_path / "size").mkdir()
    for name, length in (("small", 11), ("large", 99)):
        (tmp_path / f"size/{name}.yaml").write_text(f"# @package _global_\ndata: {{max_response_length: {length}}}\n")
    (tmp_path / "mine.yaml").write_text("defaults: [{size: small}]\n")
    sweep = plan(f"size={choices}", config_name="mine", config_path=str(tmp_path))
    assert {run.name: run.config.data.max_response_length for run in sweep.runs} == {"size-small": 11, "size-large": 99}


@pytest.mark.parametrize(
    ("values", "reason"),
    [("interval(0,1)", "no list of values"), ("range(1,1)", "gives no values"), ("range(1000000000)", "1,000 runs")],
)
def test_a_sweep_that_cannot_be_listed_is_refused(plan, values, reason):
    with pytest.raises(ConfigError, match=reason):
        plan(f"trainer.seed={values}")


def test_names_are_readable_safe_and_distinct():
    assert (
        run_name({"trainer.seed": "2", LR: "1e-06"})
        == run_name({LR: "1e-06", "trainer.seed": "2"})
        == "lr-1e-06_seed-2"
    )
    assert run_name({LR: "1", "critic.optim.lr": "2"}) == "actor.optim.lr-1_critic.optim.lr-2"
    assert run_name({"actor_rollout_ref.model.path": "Qwen/Qwen3-0.6B"}).startswith("model.path-Qwen3-0.6B-")
    awkward = ["a/m", "b/m", "../..", "", "é", "è", "a b", "a,b", "x" * 300, "x" * 301]
    names = [run_name({"key": value}) for value in awkward] + [run_name({f"key{n}": "x" * 30 for n in range(20)})]
    assert len(set(names)) == len(names) and all(re.fullmatch(r"key[\w.-]{1,117}", name, re.ASCII) for name in names)


def test_no_secret_reaches_a_name_the_record_or_a_refusal(plan, tmp_path):
    secrets = f"+{KWARGS}.api_key=hunter2-first,hunter2-second"
    leave(sweep := plan(secrets), "start", "finish")
    assert len({run.name for run in sweep.runs}) == 2
    assert "hunter2" not in str(list(tmp_path.rglob("*"))) + (tmp_path / "sweep/sweep.jsonl").read_text()
    assert list(actions(plan(f"+{KWARGS}.api_key=hunter2-third,hunter2-first")).values()) == ["starts", "is finished"]
    with pytest.raises(ConfigError, match=r"api_key=\*\*\*") as refusal:
        plan(secrets, f"{LR}=-1").refuse_bad_runs()
    assert "hunter2" not in refusal.value.args[0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("{tmp}/dumps", "{tmp}/dumps/seed-2"),
        ("{tmp}/sweep/dumps", "{tmp}/sweep/seed-2/dumps"),
        ("${{trainer.default_local_dir}}/dumps", "{tmp}/sweep/seed-2/dumps"),
        ("{tmp}/${{trainer.experiment_name}}", "{tmp}/gsm8k-seed-2"),
    ],
)
def test_each_run_dumps_to_a_folder_of_its_own(plan, tmp_path, given, expected):
    trainer = plan(f"trainer.rollout_data_dir={given.format(tmp=tmp_path)}", "trainer.seed=1,2").runs[1].config.trainer
    assert (trainer.rollout_data_dir, trainer.experiment_name) == (expected.format(tmp=tmp_path), "gsm8k-seed-2")


def test_a_folder_named_after_the_time_or_a_swept_value(plan, tmp_path):
    sweep = plan(f"trainer.default_local_dir={tmp_path}/${{now:%f}}", "trainer.seed=1,2")
    assert {run.folder.parent for run in sweep.runs} == {sweep.folder.path} and sweep.folder.path.parent == tmp_path
    sweep = plan(f"trainer.default_local_dir={tmp_path}/s${{trainer.seed}}", "trainer.seed=1,2")
    assert [run.folder for run in sweep.runs] == [tmp_path / "s1/seed-1", tmp_path / "s2/seed-2"]
    assert sweep.folder.path == tmp_path


def test_finished_runs_are_kept_when_values_or_keys_join_the_sweep(plan, tmp_path):
    leave(plan(f"{LR}=1e-3", "trainer.seed=1,2"), "start", "finish")
    found = actions(plan(f"{LR}=0.001", "trainer.seed=0,2,1"))
    assert found == {"seed-0": "starts", "seed-2": "is finished", "seed-1": "is finished"}
    found = actions(plan(f"{LR}=1e-4,1e-3", "trainer.seed=choice(1)"))
    assert found == {"lr-0.0001_seed-1": "starts", "seed-1": "is finished"}
    found = actions(plan(f"{LR}=1e-3", "trainer.total_epochs=5,30", "trainer.seed=choice(1)"))
    assert found == {"seed-1_total_epochs-5": "starts", "seed-1": "is finished"}
    shutil.rmtree(tmp_path / "sweep/seed-1")
    shutil.move(tmp_path / "sweep", tmp_path / "moved")
    found = actions(plan(f"trainer.default_local_dir={tmp_path}/moved", f"{LR}=1e-3", "trainer.seed=1,2"))
    assert found == {"seed-1": "starts", "seed-2": "is finished"}


def test_a_changed_config_goes_on_only_where_that_mixes_no_experiments(plan):
    def planned(*overrides):
        (run,) = (sweep := plan("trainer.seed=choice(1)", *overrides)).runs
        return sweep, (run.action.description, run.config.trainer.resume_mode)

    leave(planned()[0], "start", "finish", checkpoint=True)
    assert planned("trainer.total_epochs=99")[1] == ("resumes (changed: trainer.total_epochs)", "auto")
    changed, action = planned(f"{LR}=0.5")
    assert action == (f"starts again (changed: {LR})", "disable")
    leave(changed, "failure")  # It failed before it started, so the folder still holds the earlier run.
    assert planned(f"{LR}=0.5")[1] == action and planned()[1][0] == "is finished"
    leave(changed, "start", "stop")
    assert planned(f"{LR}=0.5", "trainer.resume_mode=disable")[1] == ("resumes", "auto")


@pytest.mark.parametrize(
    ("edited", "key", "if_stopped"),
    [
        ("reward.py", "reward.custom_reward_function.path", "resumes"),
        ("parts/judge.py", "reward.custom_reward_function.path", "resumes"),
        ("parts/search.py", "actor_rollout_ref.rollout.multi_turn.tool_config_path", "resumes"),
        ("rows/a.jsonl", "data.train_files", "starts again"),
    ],
)
def test_an_edited_file_is_noticed_and_said(plan, tmp_path, edited, key, if_stopped):
    files = {"reward.py": "from parts import judge", "tools.yaml": "tools: [{class_name: parts.search.Search}]"}
    for name in (*files, "parts/judge.py", "parts/search.py", "parts/unused.py", "rows/a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(files.get(name, ""))
    settings = [f"reward.custom_reward_function.path={tmp_path}/reward.py", f"data.train_files={tmp_path}/rows"]
    settings.append(f"actor_rollout_ref.rollout.multi_turn.tool_config_path={tmp_path}/tools.yaml")
    leave(plan(*settings, "trainer.seed=choice(1)"), "start", "finish", checkpoint=True)
    leave(plan(*settings, "trainer.seed=choice(2)"), "start", "stop", checkpoint=True)
    (tmp_path / "parts/unused.py").write_text("# Edited.")
    assert actions(plan(*settings, "trainer.seed=1,2")) == {"seed-1": "is finished", "seed-2": "resumes"}
    with (tmp_path / edited).open("a") as file:
        file.write("\n# Edited.")
    reason = f"(changed: the content of {key})"
    found = actions(plan(*settings, "trainer.seed=1,2"))
    assert found == {"seed-1": f"starts again {reason}", "seed-2": f"{if_stopped} {reason}"}


def test_a_default_that_has_changed_since_starts_no_run_again(plan, monkeypatch):
    from verl_lite.config.changed_defaults import EARLIER_DEFAULTS

    leave(plan("trainer.seed=choice(1)", "algorithm.gamma=0.5"), "start", "finish")
    monkeypatch.setitem(EARLIER_DEFAULTS, "algorithm.gamma", 0.5)
    leave(plan("trainer.seed=choice(2)", "algorithm.gamma=0.5"), "start", "finish")
    found = actions(plan("trainer.seed=1,2"))
    assert found == {"seed-1": "is finished", "seed-2": "starts again (changed: algorithm.gamma)"}


def test_one_sweep_holds_the_folder_at_a_time(plan):
    with plan().folder.held([]), pytest.raises(ClusterError, match="Another sweep"), plan().folder.held([]):
        pass
