"""One class for each value of `trainer.logger`. Each imports its client only when it is used."""

import json
import logging
import math
import os
import re
import sys
import textwrap
import time
import uuid
from pathlib import Path
from typing import Any, Literal, Protocol

from verl_lite.config.keys import FIELDS, value_in
from verl_lite.config.schema import Config
from verl_lite.config.secrets import shareable
from verl_lite.config.sources import holds_secret
from verl_lite.utils.redaction import one_line, redact

Sample = dict[str, Any]
Outcome = Literal["finished", "failed", "stopped"]
SAMPLE_KEYS = ("input", "output", "score")
GENERATIONS = "val/generations"

logger = logging.getLogger("verl_lite")


class Backend(Protocol):
    def rewind(self, step: int) -> None:
        """This step and those after it are going to be logged again. Most services cannot forget them."""

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def log_generations(self, step: int, samples: list[Sample]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


class FileBackend(Backend):
    """verl's format: a line of {"step": N, "data": {...}} for each step."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        path = run_dir / "file_logger.jsonl"
        root = os.environ.get("VERL_FILE_LOGGER_ROOT")
        if root:
            path = Path(root, config.trainer.project_name, f"{config.trainer.experiment_name}.jsonl")
        self._path = Path(os.environ.get("VERL_FILE_LOGGER_PATH") or path).expanduser()
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        data = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, "data": data}) + "\n")

    def log_generations(self, step: int, samples: list[Sample]) -> None:
        """The format has no place for them; samples.jsonl does."""

    def close(self, outcome: Outcome) -> None:
        """Nothing is held open."""


class TensorBoardBackend(Backend):
    def __init__(self, config: Config, run_dir: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(os.environ.get("TENSORBOARD_DIR") or str(run_dir / "tensorboard"))

    def rewind(self, step: int) -> None:
        """This is the event that `purge_step` writes. A restart needs it too, when the writer is already open."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        assert self._writer.file_writer is not None
        self._writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_generations(self, step: int, samples: list[Sample]) -> None:
        # TensorBoard renders Markdown; an indented block stays text.
        blocks = [f"**{key}**\n\n{textwrap.indent(str(one[key]), '    ')}" for one in samples for key in SAMPLE_KEYS]
        self._writer.add_text(GENERATIONS, "\n\n".join(blocks), step)
        self._writer.flush()

    def close(self, outcome: Outcome) -> None:
        self._writer.close()


class WandbBackend(Backend):
    STEP = "training/global_step"
    UPLOAD_TIMEOUT_S = 25

    def __init__(self, config: Config, run_dir: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._table = wandb.Table
        mode = wandb.setup().settings.mode
        if mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
            logger.warning(
                "wandb is not logged in, so it logs offline. Upload later with `wandb login` and `wandb sync`."
            )
            mode = "offline"
        id_file = run_dir / "wandb_run_id.txt"
        run_id = os.environ.get("WANDB_RUN_ID") or _resumed_id(config, id_file) or uuid.uuid4().hex[:12]
        # wandb's metadata includes the command line.
        has_secret = any(holds_secret(word) or redact(word) != word for word in sys.argv)
        private = {"x_disable_meta": True} if has_secret else {}
        self._run = wandb.init(
            project=one_line(config.trainer.project_name),
            name=one_line(config.trainer.experiment_name),
            config=shareable(config),
            dir=os.environ.get("WANDB_DIR") or run_dir,
            id=run_id,
            mode=mode,
            resume=None if mode == "offline" else "allow",
            reinit="create_new",
            settings=wandb.Settings(finish_timeout=self.UPLOAD_TIMEOUT_S, **private),
        )
        id_file.write_text(run_id)
        # wandb drops whatever is logged at an earlier step of its own, and a restart repeats steps.
        self._run.define_metric("*", step_metric=self.STEP)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, self.STEP: step})

    def log_generations(self, step: int, samples: list[Sample]) -> None:
        rows = [[step, *(sample[key] for key in SAMPLE_KEYS)] for sample in samples]
        self._run.log({GENERATIONS: self._table(columns=["step", *SAMPLE_KEYS], data=rows), self.STEP: step})

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code={"finished": 0, "failed": 1, "stopped": 255}[outcome])  # It shows 255 as killed.


class MlflowBackend(Backend):
    def __init__(self, config: Config, run_dir: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, entities

        self._entities = entities
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._client = MlflowClient(uri or f"sqlite:///{run_dir / 'mlflow.db'}")
        id_file = run_dir / "mlflow_run_id.txt"
        self._artifacts = None if uri else run_dir / "mlflow_artifacts"
        run_id = os.environ.get("MLFLOW_RUN_ID") or _resumed_id(config, id_file)
        if not (run_id and self._reopen(run_id)):
            run_id = self._create_run(config, self._artifacts.as_uri() if self._artifacts else None)
        self._run_id = run_id
        id_file.write_text(run_id)

    def _reopen(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            self._client.update_run(run_id, status="RUNNING")
        except MlflowException:  # It was deleted, or lives in another store.
            return False
        return True

    def _create_run(self, config: Config, artifacts: str | None) -> str:
        project = one_line(config.trainer.project_name)
        name = one_line(config.trainer.experiment_name)
        known = self._client.get_experiment_by_name(project)
        experiment_id = known.experiment_id if known else self._client.create_experiment(project, artifacts)
        run_id = self._client.create_run(experiment_id, run_name=name).info.run_id
        settings = shareable(config)
        params = [self._entities.Param(_mlflow_name(key), str(value_in(settings, key))) for key in FIELDS]
        self._client.log_batch(run_id, params=params)
        return run_id

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now_ms = int(time.time() * 1000)
        batch = [self._entities.Metric(_mlflow_name(name), value, now_ms, step) for name, value in metrics.items()]
        self._client.log_batch(self._run_id, metrics=batch)

    def log_generations(self, step: int, samples: list[Sample]) -> None:
        text = json.dumps(samples, indent=2)
        name = f"{GENERATIONS}/step_{step}.json"
        if self._artifacts is None:
            self._client.log_text(self._run_id, text, name)
        else:  # The database of a copied run folder still names the original's folder, and MLflow would write there.
            path = self._artifacts / self._run_id / "artifacts" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run_id, "KILLED" if outcome == "stopped" else outcome.upper())


def _resumed_id(config: Config, id_file: Path) -> str | None:
    """A launch that starts from step 0 in a used folder is a new run."""
    has_checkpoint = id_file.with_name("latest_checkpointed_iteration.txt").exists()
    resumes = {"auto": has_checkpoint, "resume_path": True, "disable": False}[config.trainer.resume_mode]
    return id_file.read_text().strip() if resumes and id_file.exists() else None


def _mlflow_name(name: str) -> str:
    """MLflow allows few characters, and no name that a file system would shorten, such as `a//b` or `a/../b`."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
