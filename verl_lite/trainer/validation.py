"""A validation's metrics, under verl's names, and the statistics that `verl-lite eval` reports too."""

import numpy as np

from verl_lite.batch import Batch
from verl_lite.batch.partition import rows_by
from verl_lite.config.schema import Config
from verl_lite.tracking.statistics import Answer, summarize
from verl_lite.trainer.metrics import numeric_extras, spreads_of

# For each data source, the answers to each prompt, which is known by its origin.
AnswersBySource = dict[str, dict[str, list[Answer]]]


def answers_in(batch: Batch) -> AnswersBySource:
    found: AnswersBySource = {}
    for trajectory, score, extras in zip(batch["trajectory"], batch["score"].tolist(), batch["extras"], strict=True):
        value = float(extras["acc"]) if isinstance(extras.get("acc"), int | float) else score
        length, was_cut_off = int(trajectory.loss_mask.sum()), trajectory.finish_reason == "length"
        answers = found.setdefault(trajectory.prompt.data_source, {}).setdefault(trajectory.prompt.origin, [])
        answers.append(Answer(value, score, extras.get("pred"), length, was_cut_off))
    return found


def validation_metrics(batch: Batch, config: Config) -> dict[str, float]:
    """By data source. The core metric is `acc` where the reward gives one."""
    n, records = config.actor_rollout_ref.rollout.val_kwargs.n, [one.interaction for one in batch["trajectory"]]
    metrics = spreads_of({"val-aux/num_turns": np.array([one.num_turns for one in records])}) if records[0] else {}
    sources = np.array([prompt.data_source for prompt in batch["prompt"]])
    for source, answers in answers_in(batch).items():
        part = batch.select("group", "score", "extras").take(np.flatnonzero(sources == source))
        series, groups = numeric_extras(part) | {"reward": part["score"]}, rows_by(part, "group")
        core = "acc" if "acc" in series else "reward"
        for name, values in series.items():
            section = "val-core" if name == core else "val-aux"
            by_prompt = [known for rows in groups if len(known := values[rows][~np.isnan(values[rows])])]
            metrics[f"{section}/{source}/{name}/mean@{n}"] = float(np.mean([one.mean() for one in by_prompt]))
            if n > 1:
                metrics[f"{section}/{source}/{name}/best@{n}"] = float(np.mean([one.max() for one in by_prompt]))
        summary = summarize(list(answers.values()), n, config.trainer.pass_threshold)
        names = {name: f"{core}/{name}" for name in summary if "@" in name} | {"stderr": f"{core}/stderr@{n}"}
        names |= {"length_mean": "response_length/mean", "length_max": "response_length/max"}
        names |= {"cut_off": "response_length/clip_ratio"}
        metrics |= {f"val-aux/{source}/{new}": summary[old] for old, new in names.items() if summary[old] is not None}
    return metrics
