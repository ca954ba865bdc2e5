"""Sends a step's metrics and responses to every place that keeps or shows them."""

from pathlib import Path
from typing import Any, Self

from verl_lite.batch import Batch
from verl_lite.batch.partition import rows_by
from verl_lite.config.schema import Config
from verl_lite.errors import StoppedError
from verl_lite.reward.results import plain
from verl_lite.run import names
from verl_lite.run.run_folder import RunFolder
from verl_lite.tracking.console import Console
from verl_lite.tracking.loggers import Loggers

SAMPLES_KEPT = {"train": 2, "val": 4}


class Recorder:
    def __init__(self, config: Config, tokenizer: Any, total_steps: int, folder: RunFolder) -> None:
        self._trainer, self._tokenizer, self._folder = config.trainer, tokenizer, folder
        self.console = Console(total_steps, "console" in self._trainer.logger)
        self._config = config
        self._loggers: Loggers | None = None
        self.last_metrics: dict[str, float] = {}

    def loggers(self) -> Loggers:
        """The first call starts them. It must come after the run knows whether it continues an earlier one."""
        if self._loggers is None:
            self._folder.claim_for_loggers()
            self._loggers = Loggers(self._config, self._folder.path)
        return self._loggers

    def metrics(self, step: int, metrics: dict[str, float], merge: bool = False) -> None:
        self.last_metrics = {"step": step} | metrics
        if merge:
            self._folder.merge_metrics(step, metrics)
        else:
            self._folder.append(names.METRICS, [self.last_metrics])
        self.loggers().log(step, metrics)
        self.console.show_step(step, metrics)

    def responses(self, step: int, batch: Batch, split: str) -> None:
        validates = split == "val"
        wanted = max(SAMPLES_KEPT[split], self._trainer.log_val_generations if validates else 0)
        firsts = [rows[0] for rows in rows_by(batch, "group")[:wanted]]
        samples = [self._sample(batch, row) for row in firsts]
        kept = [
            sample | self._turns(batch, row)
            for sample, row in zip(samples[: SAMPLES_KEPT[split]], firsts, strict=False)
        ]
        self._folder.append(names.SAMPLES, ({"step": step, "split": split} | sample for sample in kept))
        if validates:
            self.console.remember_answers([prompt.messages[-1]["content"] for prompt in _prompts(batch)], kept)
            if self._trainer.log_val_generations:
                self.loggers().log_generations(step, samples[: self._trainer.log_val_generations])
        if folder := self._trainer.validation_data_dir if validates else self._trainer.rollout_data_dir:
            self._folder.dump(Path(folder), step, (self._dump(step, batch, row) for row in range(len(batch))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.console.close()
        stopped = isinstance(error, StoppedError | KeyboardInterrupt)
        if self._loggers:
            self._loggers.close("stopped" if stopped else "failed" if error else "finished")

    def _sample(self, batch: Batch, row: int) -> dict[str, Any]:
        prompt = self._tokenizer.decode(batch["prompt_ids"][row].tolist(), skip_special_tokens=True)
        return {"input": prompt, "output": batch["output"][row], "score": float(batch["score"][row])}

    def _turns(self, batch: Batch, row: int) -> dict[str, Any]:
        record = batch["trajectory"][row].interaction
        return {"turns": record.messages} if record else {}

    def _dump(self, step: int, batch: Batch, row: int) -> dict[str, Any]:
        ids = {name: batch[name][row].tolist() for name in ("prompt_ids", "response_ids")}
        line = {"uid": f"{step}-{batch['group'][row]}", "step": step} | self._sample(batch, row) | ids
        trajectory = batch["trajectory"][row]
        mask = trajectory.loss_mask.astype(int).tolist()
        episode = {
            "response_mask": mask,
            "messages": plain(trajectory.messages),
            "finish_reason": trajectory.finish_reason,
        }
        return line | episode | {name: value for name, value in batch["extras"][row].items() if name not in line}


def _prompts(batch: Batch) -> list[Any]:
    return [batch["prompt"][rows[0]] for rows in rows_by(batch, "group")[: SAMPLES_KEPT["val"]]]
