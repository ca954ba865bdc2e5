"""Chooses which metrics get a chart."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from verl_lite.errors import RefusedError
from verl_lite.report.runs import Run

REWARD, STEP_TIME = "critic/score/mean", "timing_s/step"
TRAINING_CURVES = {
    "train/loss": "Loss",
    "val/loss": "Validation loss",
    "train/grad_norm": "Gradient norm",
    "actor/kl_loss": "KL from the reference",
    "actor/reward_kl_penalty": "KL from the reference, in the reward",
    "actor/ppo_kl": "KL from the old policy",
    "actor/entropy": "Entropy",
    "actor/grad_norm": "Gradient norm",
    "response_length/mean": "Response length",
    "response_length/clip_ratio": "Responses cut off",
    "num_turns/mean": "Turns in an episode",
    "tools/call_frequency": "Tool calls in an episode",
    "tools/failure_frequency": "Calls that failed",
    "timing_s/agent_loop/tool_calls/mean": "Seconds in tools, for an episode",
    "critic/vf_loss": "Value loss",
    "training/rollout_probs_diff_mean": "Rollout against trainer",
    STEP_TIME: "Seconds a step",
}
# The trainer logs these itself. Whatever else stands under reward/ or actor/ is a component or a loss's diagnostic.
ROUTINE = {
    "reward/skipped",
    *("actor/pg_loss", "actor/pg_clipfrac", "actor/pg_clipfrac_lower", "actor/lr", "actor/kl_coef"),
    *("actor/skipped_responses", "actor/skipped_updates", "actor/reward_kl_penalty_coeff"),
}
MOST_OF_A_KIND = 12


class Chosen(NamedTuple):
    """`titles` has each metric that gets a chart, in order. `left_out` counts those beyond the limit of their kind."""

    titles: dict[str, str]
    left_out: int


def choose_metrics(runs: Sequence[Run], patterns: Sequence[str]) -> Chosen:
    logged = sorted({metric for run in runs for metric in run.metrics})
    drawable = [metric for metric in logged if any(len(run.series(metric).finite) for run in runs)]
    others = [metric for metric in drawable if metric not in ROUTINE and metric not in TRAINING_CURVES]
    kinds = {
        "Validation": validation_metrics(runs),
        "A source's reward": [metric for metric in others if fnmatchcase(metric, "sources/*/score/mean")],
        "Reward component": [metric for metric in others if metric.startswith("reward/")],
        "Diagnostic": [metric for metric in others if metric.startswith("actor/")],
    }
    titles = {REWARD: "Reward"} | {one: title for title, found in kinds.items() for one in found[:MOST_OF_A_KIND]}
    titles = {metric: title for metric, title in (titles | TRAINING_CURVES).items() if metric in drawable}
    asked = {metric: titles.get(metric, "") for pattern in patterns for metric in _matching(pattern, logged)}
    beyond = {metric for found in kinds.values() for metric in found[MOST_OF_A_KIND:]}
    return Chosen(asked | titles, len(beyond - asked.keys()))


def validation_metrics(runs: Sequence[Run]) -> list[str]:
    """The core ones, with the means first."""
    found = {metric for run in runs for metric in run.metrics if metric.startswith("val-core/")}
    return sorted(found, key=lambda metric: ("/mean@" not in metric, metric))


def _matching(pattern: str, logged: list[str]) -> list[str]:
    if found := [pattern] if pattern in logged else [metric for metric in logged if fnmatchcase(metric, pattern)]:
        return found
    near = [metric for metric in logged if pattern.strip("*") in metric][:5] or get_close_matches(pattern, logged)
    sections = dict.fromkeys(f"{metric.partition('/')[0]}/*" if "/" in metric else metric for metric in logged)
    advice = f"Did you mean {' or '.join(near)}?" if near else f"The runs logged: {', '.join(sections) or 'nothing'}."
    raise RefusedError(f"--metric {pattern} matches no logged metric. {advice}")
