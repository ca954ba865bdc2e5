"""A step's metrics, under verl's names."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from verl_lite.batch import Batch
from verl_lite.batch.partition import rows_by_group
from verl_lite.config.schema import Config

# These come from the workers already weighted. The other statistics are means over the tokens that were trained on.
LOSSES = ("pg_loss", "kl_loss", "vf_loss")
LARGEST_METRIC = float(np.finfo(np.float32).max)  # Loggers store fp32, and a mean of larger values could overflow.


class StepMetrics(dict[str, float]):
    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[f"timing_s/{phase}"] = self.get(f"timing_s/{phase}", 0.0) + time.perf_counter() - start

    def measure(self, phase: str, method: Callable[..., Batch], *args: Any) -> Batch:
        """Call the workers, and note the time, the part of it that they spent at work, and their peak memory."""
        with self.timed(phase):
            result = method(*args)
        self["perf/worker_seconds"] = self.get("perf/worker_seconds", 0.0) + result.meta["seconds"]
        name = f"perf/peak_memory_gb/{phase}"
        self[name] = max(self.get(name, 0.0), result.meta["peak_memory_gb"])
        return result

    def average(self, role: str, updates: list[dict[str, float]], **constants: float) -> None:
        means = {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]}
        self.update({f"{role}/{name}": value for name, value in (means | constants).items()})


def update_metrics(result: Batch, mini: Batch) -> dict[str, float]:
    sums = {name: float(col.sum(dtype=float)) for name, col in result.columns.items() if isinstance(col, np.ndarray)}
    tokens = max(int(mini["tokens"].sum()), 1)
    means = {name: total if name in LOSSES else total / tokens for name, total in sums.items()}
    unclipped = {"pg_clipfrac": 0.0, "pg_clipfrac_lower": 0.0} if "pg_loss" in sums else {}
    return unclipped | means | {"grad_norm": result.meta["grad_norm"]}


def policy_metrics(outputs: Batch, batch: Batch) -> dict[str, float]:
    """The entropy, and how far the trainer is from the rollout that drew these tokens."""
    mask = batch["loss_mask"]
    trainer, rollout = outputs["log_probs"].where(mask), batch["rollout_log_probs"].where(mask)
    slabs = [(ours.values, theirs.values) for ours, theirs in zip(trainer.slabs(), rollout.slabs(), strict=True)]
    metrics = {"actor/entropy": float(outputs["entropy"].where(mask).values.mean())}
    for name, scale in (("probs", np.exp), ("log_probs", np.asarray)):
        gaps = (np.abs(scale(ours) - scale(theirs)) for ours, theirs in slabs)
        sums, peaks = np.array([(gap.sum(), gap.max(initial=0)) for gap in gaps], float).T
        metrics[f"training/rollout_{name}_diff_mean"] = float(sums.sum() / len(trainer.values))
        metrics[f"training/rollout_{name}_diff_max"] = float(peaks.max())
    return metrics


def batch_metrics(batch: Batch, config: Config) -> dict[str, float]:
    mask = batch["loss_mask"]
    per_token = {name: batch[name].where(mask).values for name in ("advantages", "returns", "values") if name in batch}
    spreads = {f"critic/{name}": values for name, values in per_token.items()}
    spreads |= {"critic/score": batch["score"], "critic/rewards": batch["reward"]}
    metrics = {f"reward/{name}": float(np.nanmean(values)) for name, values in numeric_extras(batch).items()}
    for name, limit in (("prompt", config.data.max_prompt_length), ("response", config.data.max_response_length)):
        lengths = spreads[f"{name}_length"] = batch[f"{name}_ids"].lengths
        metrics[f"{name}_length/clip_ratio"] = float((lengths == limit).mean())
    for name, values in spreads.items():
        metrics |= {f"{name}/{kind}": float(getattr(values, kind)()) for kind in ("mean", "max", "min")}
    if "values" in per_token:
        unexplained = (per_token["returns"] - per_token["values"]).var()
        metrics["critic/vf_explained_var"] = float(1 - unexplained / (per_token["returns"].var() + 1e-5))
    metrics["perf/total_num_tokens"] = int(spreads["prompt_length"].sum() + spreads["response_length"].sum())
    return metrics


def validation_metrics(batch: Batch, n: int) -> dict[str, float]:
    """By data source. The core metric is `acc` where the reward gives one."""
    metrics = {}
    sources = np.array([prompt.data_source for prompt in batch["prompt"]])
    for source in dict.fromkeys(sources.tolist()):
        part = batch.select("group", "score", "extras").take(np.flatnonzero(sources == source))
        series, groups = numeric_extras(part) | {"reward": part["score"]}, rows_by_group(part)
        for name, values in series.items():
            section = "val-core" if name == ("acc" if "acc" in series else "reward") else "val-aux"
            by_prompt = [known for rows in groups if len(known := values[rows][~np.isnan(values[rows])])]
            metrics[f"{section}/{source}/{name}/mean@{n}"] = float(np.mean([one.mean() for one in by_prompt]))
            if n > 1:
                metrics[f"{section}/{source}/{name}/best@{n}"] = float(np.mean([one.max() for one in by_prompt]))
    return metrics


def numeric_extras(batch: Batch) -> dict[str, np.ndarray]:
    """The reward's other keys that hold numbers, with NaN where a response has none."""
    series: dict[str, np.ndarray] = {}
    for row, extras in enumerate(batch["extras"]):
        for name, value in extras.items():
            if isinstance(value, int | float) and abs(value) <= LARGEST_METRIC:
                if name not in series:
                    series[name] = np.full(len(batch), np.nan)
                series[name][row] = value
    return series
