import json
import logging
import math
import os
import shutil
import socket
import string
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from verl_lite import load_config
from verl_lite.config.schema import Config
from verl_lite.errors import ConfigError
from verl_lite.tracking import loggers as loggers_module
from verl_lite.tracking.backends import FileBackend
from verl_lite.tracking.loggers import Loggers, check_loggers

METRIC = "val-core/openai/gsm8k/acc/mean@1"
SAMPLES = [{"input": "1 + 1?", "output": "<b>2</b>\n# sure", "score": 1.0}]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "TENSORBOARD_", "VERL_FILE_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    folders = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC")
    for name, value in (settings | {"DO_NOT_TRACK": "1"} | {name: tmp_path / name for name in folders}).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("verl_lite"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("verl_lite"), "propagate", False)
    return lambda: [record.getMessage() for record in caplog.records if record.name == "verl_lite"]


def config_with(*names, **trainer):
    return Config(trainer={"logger": list(names), "project_name": "project", "experiment_name": "trial", **trainer})


def train_and_resume(name, run_dir):
    """Steps 1 and 2, a checkpoint at step 1, then steps 2 and 3."""
    for steps in ([1, 2], [2, 3]):
        loggers = Loggers(config_with("console", name), run_dir)
        for step in steps:
            loggers.log(step, {METRIC: step / 4, "actor/grad_norm": math.inf, "val-aux//data/a+b/acc": 1})
        loggers.log_generations(steps[-1], SAMPLES)
        loggers.close()
        (run_dir / "latest_checkpointed_iteration.txt").write_text("1")


@pytest.mark.parametrize(
    ("variable", "written"),
    [("", "run/file_logger.jsonl"), ("VERL_FILE_LOGGER_ROOT", "x/project/trial.jsonl"), ("VERL_FILE_LOGGER_PATH", "x")],
)
def test_file(tmp_path, monkeypatch, variable, written):
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "x"))
    train_and_resume("file", tmp_path / "run")
    lines = [json.loads(line) for line in (tmp_path / written).read_text().splitlines()]
    assert [(line["step"], line["data"][METRIC]) for line in lines] == [(1, 0.25), (2, 0.5), (2, 0.5), (3, 0.75)]
    assert lines[0]["data"]["actor/grad_norm"] is None


def test_tensorboard(tmp_path, warnings):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_and_resume("tensorboard", tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars(METRIC)} == {1: 0.25, 2: 0.5, 3: 0.75}
    text = events.Tensors("val/generations/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "    <b>2</b>\n    # sure" in text
    assert warnings() == []


def test_after_a_resume_tensorboard_and_the_file_have_each_step_once(train, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    settings = ["trainer.logger=[tensorboard,file]", "trainer.save_freq=1", "reward.num_workers=0"]
    train(*settings, folder=tmp_path)
    shutil.rmtree(tmp_path / "global_step_2")
    run = train(*settings, folder=tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard"))
    events.Reload()
    assert [event.step for event in events.Tensors("critic/score/mean")] == [1, 2]
    assert [line["step"] for line in run.lines("file_logger.jsonl")] == [1, 2]


@pytest.mark.parametrize("name", [*(f"a{sign}b" for sign in string.punctuation + " é"), "x" * 128, "x" * 129])
def test_the_check_refuses_the_project_names_that_wandb_refuses(name):
    wandb = pytest.importorskip("wandb")
    config = config_with("wandb", project_name=name)
    try:
        wandb.Settings(project=name)
    except wandb.errors.UsageError:
        with pytest.raises(ConfigError, match=r"trainer\.project_name='(a-b|x{128})'"):
            check_loggers(config)
    else:
        check_loggers(config)


def test_mlflows_telemetry_is_off(tmp_path, monkeypatch):
    """MLflow sends nothing from under pytest, whatever this variable says."""
    variables = pytest.importorskip("mlflow.environment_variables")
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    Loggers(config_with("mlflow"), tmp_path).close()
    assert variables.MLFLOW_DISABLE_TELEMETRY.get()


def wandb_history(path):
    """A .wandb file is a LevelDB log of protocol buffers: 32 KiB blocks of records with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, body = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        size, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        body += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        offset += -offset % 32768 if -offset % 32768 < 7 else 0
        if kind in (1, 4):
            items, body = Record.FromString(body).history.item, b""
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb(tmp_path, warnings):
    wandb = pytest.importorskip("wandb")
    try:
        train_and_resume("wandb", tmp_path)
    finally:
        wandb.teardown()
    assert warnings() == []
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'wandb_run_id.txt').read_text()}.wandb"}
    rows = [row for file in files for row in wandb_history(file) if METRIC in row]
    assert sorted((row["training/global_step"], row[METRIC]) for row in rows) == [
        (1, 0.25),
        (2, 0.5),
        (2, 0.5),
        (3, 0.75),
    ]
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/media/table/val/*")]
    assert [[3, *SAMPLES[0].values()]] in [table["data"] for table in tables]


def test_wandb_without_a_login_logs_offline_and_asks_nothing(tmp_path, monkeypatch, warnings):
    wandb = pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with socket.create_server(("127.0.0.1", 0)) as stand_in:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{stand_in.getsockname()[1]}")
        try:
            Loggers(config_with("wandb"), tmp_path).close()
        finally:
            wandb.teardown()
    [warning] = warnings()
    assert "not logged in" in warning
    assert list(tmp_path.glob("wandb/offline-run-*"))


@pytest.mark.parametrize("store", ["default", "from the environment"])
def test_mlflow(tmp_path, monkeypatch, warnings, store):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    run_dir = tmp_path / "my run"
    if store == "default":
        pytest.importorskip("alembic")
        uri = f"sqlite:///{run_dir}/mlflow.db"
    else:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "store").as_uri())
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    train_and_resume("mlflow", run_dir)
    assert warnings() == []
    client = mlflow.MlflowClient(uri)
    experiments = [client.get_experiment_by_name("project").experiment_id]
    [run] = client.search_runs(experiments)
    assert (run.info.run_name, run.info.status, run.data.params["trainer.seed"]) == ("trial", "FINISHED", "1")
    history = client.get_metric_history(run.info.run_id, "val-core/openai/gsm8k/acc/mean_at_1")
    assert {point.step: point.value for point in history} == {1: 0.25, 2: 0.5, 3: 0.75}
    assert json.loads(next(tmp_path.rglob("step_3.json")).read_text()) == SAMPLES
    assert {path.name for path in tmp_path.iterdir()} <= {"my run", "store"}

    Loggers(config_with("mlflow", resume_mode="disable"), run_dir).close()
    (run_dir / "mlflow_run_id.txt").write_text("0" * 32)
    Loggers(config_with("mlflow"), run_dir).close()
    assert len(client.search_runs(experiments)) == 3


@pytest.mark.parametrize("name", ["file", "tensorboard", "wandb", "mlflow"])
def test_no_logger_gets_a_secret(tmp_path, monkeypatch, warnings, name):
    client = pytest.importorskip({"file": "json"}.get(name, name))
    monkeypatch.setenv("JUDGE_KEY", "from-variable")
    kwargs = "reward.custom_reward_function.reward_kwargs"
    overrides = [f"trainer.logger={name}", f"{kwargs}.api_key=${{oc.env:JUDGE_KEY}}", f"{kwargs}.password=written-out"]
    monkeypatch.setattr(sys, "argv", ["main_ppo", *overrides])
    try:
        loggers = Loggers(load_config(overrides), tmp_path)
        loggers.log(1, {"reward/written-out": 1})
        loggers.log_generations(1, [{"input": "written-out", "output": "from-variable", "score": 1}])
        loggers.close()
    finally:
        getattr(client, "teardown", lambda: None)()
    assert len(warnings()) == 1  # It is about the literal secret.
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"written-out" not in written and b"from-variable" not in written
    assert b"***" in written and (name == "file" or b"${oc.env:JUDGE_KEY}" in written)


def test_a_copied_run_leaves_the_originals_mlflow_artifacts_alone(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    train_and_resume("mlflow", original := tmp_path / "original")
    shutil.copytree(original, tmp_path / "copy")
    loggers = Loggers(config_with("mlflow"), tmp_path / "copy")
    loggers.log_generations(4, SAMPLES)
    loggers.close()
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("step_4.json")] == ["copy"]
    client, run_id = (
        mlflow.MlflowClient(f"sqlite:///{original}/mlflow.db"),
        (original / "mlflow_run_id.txt").read_text(),
    )
    assert len(client.list_artifacts(run_id, "val/generations")) == 2


@pytest.mark.parametrize(("blocked", "expected"), [("", "could not start"), ("log.jsonl", "failed")])
def test_a_failing_logger_warns_once_and_the_others_go_on(tmp_path, monkeypatch, warnings, blocked, expected):
    (tmp_path / "logs" / blocked).mkdir(parents=True) if blocked else (tmp_path / "logs").touch()
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "logs" / "log.jsonl"))
    steps = []
    healthy = type("Healthy", (), {"log": lambda _, step, metrics: steps.append(step), "close": lambda *_: None})
    monkeypatch.setitem(loggers_module.BACKENDS, "wandb", lambda *_: healthy())
    loggers = Loggers(config_with("file", "wandb"), tmp_path)
    for step in range(3):
        loggers.log(step, {METRIC: 1})
    loggers.close()
    [warning] = warnings()
    assert f"The file logger {expected}" in warning
    assert steps == [0, 1, 2]


def test_a_stalled_logger_holds_nothing_up(tmp_path, monkeypatch, warnings):
    release = threading.Event()
    monkeypatch.setattr(FileBackend, "log", lambda *_: release.wait())
    loggers = Loggers(config_with("file"), tmp_path)
    monkeypatch.setattr(loggers_module, "PATIENCE_S", 0.1)
    loggers.log(1, {METRIC: 1})
    loggers.close()
    release.set()
    assert "has not finished" in warnings()[0]


def test_a_missing_package_is_refused_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "alembic", None)
    check_loggers(config_with("console", "file"))
    with pytest.raises(ConfigError, match=r'pip install "\.\[wandb,mlflow\]"'):
        check_loggers(config_with("console", "wandb", "mlflow"))


def test_the_check_imports_no_client():
    pytest.importorskip("wandb")
    program = (
        "import sys; from verl_lite.tracking.loggers import Config, check_loggers;"
        "check_loggers(Config(trainer={'logger': 'wandb'})); assert not {'wandb', 'mlflow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
