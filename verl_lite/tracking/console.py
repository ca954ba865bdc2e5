"""What a person sees of a run: a progress bar on a terminal, a line a step in a log file, and a summary."""

import math
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from verl_lite.utils.jsonl import Row, read_rows
from verl_lite.utils.redaction import one_line, redact
from verl_lite.utils.streams import on_a_terminal, write_line

SHOWN = {
    "reward": "critic/score/mean",
    "loss": "train/loss",
    "length": "response_length/mean",
    "entropy": "actor/entropy",
    "kl": "actor/kl_loss",
    "kl_penalty": "actor/reward_kl_penalty",
    "grad_norm": "actor/grad_norm",
}
ANSWER_WIDTH = 60


class Console:
    def __init__(self, total_steps: int, shows_steps: bool) -> None:
        self._total_steps = total_steps
        self._shows_steps = shows_steps
        self._bar: tqdm[Any] | None = None
        self._started = time.monotonic()
        self._step_seconds: list[float] = []
        self._has_trained = False
        self._validation: Row = {}
        self._questions: list[str] = []
        self._answers: list[Row] = []

    @staticmethod
    def print(text: str) -> None:
        with suppress(OSError, ValueError):  # Nobody reads it any more, which is no reason to stop training.
            write_line(text, sys.stdout)

    def show_step(self, step: int, metrics: dict[str, float]) -> None:
        if "timing_s/step" in metrics:
            self._has_trained = True
            if self._shows_steps:
                self._show_training(step, metrics)
        core = _core_metrics(metrics)
        if core:
            self._validation = {"step": step} | metrics
            figures = "  ".join(f"{name} {value:.3f}" for name, value in core.items())
            self.print(f"validation at step {step}  {figures}")

    def remember_answers(self, questions: list[str], answers: list[dict[str, Any]]) -> None:
        self._questions = questions
        self._answers = answers

    def show_summary(self, run: Path, checkpoint: Path | None) -> None:
        self.close()
        lines = [f"\nDone in {tqdm.format_interval(time.monotonic() - self._started)}."]
        if self._has_trained and self._validation:
            lines += self._before_and_after(run)
        program = f"{_typed(Path(sys.executable))} -m verl_lite"
        lines += ["\nNext:", f"  {program} report {_typed(run)}"]
        if checkpoint:
            lines.append(f"  {program} export {_typed(checkpoint)} --out exported")
        self.print("\n".join(lines))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _before_and_after(self, run: Path) -> list[str]:
        """The first validation is read from the run folder, because an earlier launch may have made it."""
        start = next(filter(_core_metrics, read_rows(run / "metrics.jsonl")), self._validation)
        step = start["step"]
        if step >= self._validation["step"]:
            return []
        first = _core_metrics(start)
        last = _core_metrics(self._validation)
        since = f" (since step {step})" if step else ""
        lines = [f"  {name}: {first[name]:.3f} -> {last[name]:.3f}{since}" for name in first if name in last]
        earlier = (row for row in read_rows(run / "samples.jsonl") if (row["step"], row["split"]) == (step, "val"))
        for question, after, before in zip(self._questions, self._answers, earlier, strict=False):
            if redact(before["input"]) == redact(after["input"]):  # A resume may validate on other prompts.
                lines.append(f"\n  {_brief(question)}")
                for when, answer in (("before", before), ("after", after)):
                    score = math.nan if answer["score"] is None else answer["score"]
                    lines.append(f"    {when:<7}{score:5.2f}  {_brief(answer['output'])}")
        return lines

    def _show_training(self, step: int, metrics: dict[str, float]) -> None:
        figures = [f"{label} {metrics[name]:.3g}" for label, name in SHOWN.items() if name in metrics]
        if on_a_terminal():
            if self._bar is None:
                self._bar = tqdm(
                    total=self._total_steps, initial=step, unit="step", file=sys.stdout, dynamic_ncols=True
                )
            self._bar.update(step - self._bar.n)
            self._bar.set_postfix_str(", ".join(figures[:2]))
            return
        self._step_seconds = [*self._step_seconds[-19:], metrics["timing_s/step"]]
        left = (self._total_steps - step) * sum(self._step_seconds) / len(self._step_seconds)
        pace = f"{metrics['timing_s/step']:.1f} s  {tqdm.format_interval(left)} left"
        self.print("  ".join([f"step {step}/{self._total_steps}", *figures, pace]))


def _core_metrics(metrics: Row) -> dict[str, float]:
    is_core = ("val-core/", "val/loss")
    core = {name: value for name, value in metrics.items() if name.startswith(is_core) and value is not None}
    return {one_line(name.removeprefix("val-core/")): value for name, value in core.items()}


def _brief(text: str) -> str:
    """As a literal, so that a model's output cannot steer the terminal."""
    text = redact(text)  # Half a secret would no longer be recognised.
    return repr(text if len(text) <= ANSWER_WIDTH else text[:ANSWER_WIDTH] + "...")


def _typed(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
