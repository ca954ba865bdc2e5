"""Sends a step's metrics and responses to every place that keeps or shows them."""

from pathlib import Path
from typing import Any, Self

from verl_lite.batch import Batch
from verl_lite.batch.partition import rows_by
from verl_lite.config.schema import Config
from verl_lite.errors import StoppedError
from verl_lite.reward.results import plain
from verl_lite.run import names
from verl_lite.run.files import json_safe
from verl_lite.run.run_folder import RunFolder
from verl_lite.tracking.console import Console
from verl_lite.tracking.loggers import Loggers

SAMPLES_KEPT = {"train": 2, "val": 4}
# A whole group is many times the size of a sample, so a run keeps only about this many, however long it is.
WHOLE_GROUPS_KEPT = 50


class Recorder:
    def __init__(self, config: Config, tokenizer: Any, total_steps: int, folder: RunFolder) -> None:
        self._trainer, self._tokenizer, self._folder = config.trainer, tokenizer, folder
        self.console = Console(total_steps, "console" in self._trainer.logger)
        self._config, self._total_steps = config, total_steps
        self._last_whole_group: dict[str, int] = {}  # The step at which each split last kept one.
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
        groups, keeps_a_group = rows_by(batch, "group"), self._is_due_for_a_group(step, split)
        if keeps_a_group and not validates:  # Validation shows the same prompts each time, so its order stays.
            groups.sort(key=lambda rows: not _scores_differ(batch, rows))
        shown = groups[: SAMPLES_KEPT[split]]
        kept = [self._sample(batch, rows[0]) | self._response(batch, rows[0]) for rows in shown]
        if keeps_a_group and shown:
            at = next((at for at, rows in enumerate(shown) if _scores_differ(batch, rows)), 0)
            if len(shown[at]) > 1:
                kept[at]["group"] = [json_safe(self._response(batch, row)) for row in shown[at]]
            self._last_whole_group[split] = step
        self._folder.append(names.SAMPLES, ({"step": step, "split": split} | sample for sample in kept))
        if validates:
            self.console.remember_answers([batch["prompt"][rows[0]].messages[-1]["content"] for rows in shown], kept)
            if wanted := self._trainer.log_val_generations:
                self.loggers().log_generations(step, [self._sample(batch, rows[0]) for rows in groups[:wanted]])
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

    def _response(self, batch: Batch, row: int) -> dict[str, Any]:
        """An advantage can differ from token to token, so this is its mean over the tokens that are trained on."""
        response = {"output": batch["output"][row], "score": float(batch["score"][row])}
        if "advantages" in batch:
            response["advantage"] = float(batch["advantages"][row][batch["loss_mask"][row]].mean())
        if record := batch["trajectory"][row].interaction:
            response["turns"] = record.messages
        return response

    def _is_due_for_a_group(self, step: int, split: str) -> bool:
        """The gaps double from the first step on, so that a long run also has groups to show early."""
        last = self._last_whole_group.get(split)
        if last is None or step <= last or step >= self._total_steps:
            return True
        return step - last >= min(last, self._total_steps / WHOLE_GROUPS_KEPT)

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


def _scores_differ(batch: Batch, rows: list[int]) -> bool:
    """A group with equal scores says little about what the step learned."""
    return len(set(batch["score"][rows].tolist())) > 1
