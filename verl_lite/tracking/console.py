"""What a person sees of a run: a progress bar on a terminal, a line a step in a log file, and a summary."""

import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from verl_lite.streams import on_a_terminal, write_line

SHOWN = {
    "reward": "critic/score/mean",
    "length": "response_length/mean",
    "entropy": "actor/entropy",
    "kl": "actor/kl_loss",
    "kl_penalty": "actor/reward_kl_penalty",
    "grad_norm": "actor/grad_norm",
}
ANSWER_WIDTH = 60


class Console:
    def __init__(self, total_steps: int, shows_steps: bool) -> None:
        self._total_steps, self._shows_steps = total_steps, shows_steps
        self._bar: tqdm[Any] | None = None
        self._started = time.monotonic()
        self._step_seconds: list[float] = []
        self._validations: list[dict[str, float]] = []
        self._questions: list[str] = []
        self._answers: list[list[dict[str, Any]]] = []

    @staticmethod
    def print(text: str) -> None:
        with suppress(OSError, ValueError):  # Nobody reads it any more, which is no reason to stop training.
            write_line(text, sys.stdout)

    def show_step(self, step: int, metrics: dict[str, float]) -> None:
        if self._shows_steps and "timing_s/step" in metrics:
            self._show_training(step, metrics)
        if core := {name.removeprefix("val-core/"): v for name, v in metrics.items() if name.startswith("val-core/")}:
            self._validations = [*self._validations[:1], core]
            self.print(f"validation at step {step}  " + "  ".join(f"{name} {v:.3f}" for name, v in core.items()))

    def remember_answers(self, questions: list[str], answers: list[dict[str, Any]]) -> None:
        self._questions, self._answers = questions, [*self._answers[:1], answers]

    def show_summary(self, run: Path, checkpoint: Path | None) -> None:
        self.close()
        lines = [f"\nDone in {tqdm.format_interval(time.monotonic() - self._started)}."]
        if len(self._validations) == 2:
            first, last = self._validations
            lines += [f"  {name}: {first[name]:.3f} -> {last[name]:.3f}" for name in first if name in last]
            for question, before, after in zip(self._questions, *self._answers, strict=False):
                lines.append(f"\n  {_brief(question)}")
                for when, answer in (("before", before), ("after", after)):
                    lines.append(f"    {when:<7}{answer['score']:5.2f}  {_brief(answer['output'])}")
        program = f"{_typed(Path(sys.executable))} -m verl_lite"
        lines += ["\nNext:", f"  {program} report {_typed(run)}"]
        if checkpoint:
            lines.append(f"  {program} export {_typed(checkpoint)} --out exported")
        self.print("\n".join(lines))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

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


def _brief(text: str) -> str:
    """As a literal, so that a model's output cannot steer the terminal."""
    return repr(text if len(text) <= ANSWER_WIDTH else text[:ANSWER_WIDTH] + "...")


def _typed(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
