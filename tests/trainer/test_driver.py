"""The driver is watched too, here from Python. tests/cli/test_endings.py has the command line."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.runs import MODEL, Run
from verl_lite import ConfigError, RunFailedError

WATCHED = (f"{MODEL}.external_lib=tests.trainer.unruly", "watchdog.stall_timeout_s=5", "watchdog.warn_after_s=2")


@pytest.fixture(scope="module")
def train(train):
    return partial(train, on_ray=True)


@pytest.mark.parametrize(("name", "in_a_thread"), [("sleeps", False), ("holds_the_gil", False), ("sleeps", True)])
def test_fit_raises_with_the_drivers_stack_and_the_process_lives(name, in_a_thread, train, tmp_path):
    def fit():
        train(*WATCHED, f"algorithm.adv_estimator={name}", folder=tmp_path)

    train()  # The workers must belong to the main thread, where the fixture closes them.
    with ThreadPoolExecutor() as threads, pytest.raises(RunFailedError, match="Stack of the driver") as caught:
        threads.submit(fit).result() if in_a_thread else fit()
    failure, events = Run(tmp_path).failure, Run(tmp_path).lines("events.jsonl")
    assert [failure[key] for key in ("kind", "rank", "step")] == ["stalled", None, 2] and caught.value.exit_code == 3
    assert failure["stacks"]["driver"].endswith(f" in {name}")
    assert any("The driver has made no progress for 2 s" in event["message"] for event in events)


@pytest.mark.parametrize("name", ["is_slow_and_says_so", "is_debugged"])
def test_what_is_no_stall(name, train):
    run = train(*WATCHED, f"algorithm.adv_estimator={name}")
    assert len(run.metrics) == 2 and "warning" not in [event["kind"] for event in run.lines("events.jsonl")]


def test_a_slow_reward_and_a_hung_logger_are_no_stall_either(train, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_lite.tracking.loggers.PATIENCE_S", 7)
    monkeypatch.setattr("verl_lite.tracking.backends.FileBackend.close", lambda *_: time.sleep(20))
    (tmp_path / "slow.py").write_text("import time\ndef compute_score(solution_strs): return time.sleep(7) or [0] * 32")
    slow = [f"reward.custom_reward_function.path={tmp_path}/slow.py", "reward.reward_manager.name=batch"]
    run = train(*WATCHED, *slow, "trainer.logger=[file]", "trainer.total_training_steps=1")
    (warning,) = [event["message"] for event in run.lines("events.jsonl") if event["kind"] == "warning"]
    assert "the file logger has not finished" in warning


def test_sys_exit_in_an_estimator_or_a_library_is_a_failure(train, tmp_path, monkeypatch):
    with pytest.raises(RunFailedError, match=r"(?s)in exits.*SystemExit: 0"):
        train(*WATCHED, "algorithm.adv_estimator=exits", folder=tmp_path)
    assert (Run(tmp_path).failure["kind"], Run(tmp_path).failure["step"]) == ("raised", 2)
    (tmp_path / "leaves.py").write_text("import sys; sys.exit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match="does not import: SystemExit"):
        train(f"{MODEL}.external_lib=leaves", "algorithm.adv_estimator=mine")


def test_a_failed_run_is_marked_as_failed_in_mlflow(train, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    with pytest.raises(RunFailedError):
        train(WATCHED[0], "algorithm.adv_estimator=exits", "trainer.logger=[mlflow]", folder=tmp_path)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    assert client.get_run((tmp_path / "mlflow_run_id.txt").read_text()).info.status == "FAILED"
