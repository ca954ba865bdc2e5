"""A step's metrics, under verl's names."""

from math import prod

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.schema import Config
from verl_lite.preflight.context import RunContext

# These come from the workers already weighted. The other statistics are means over the tokens that were trained on.
LOSSES = ("pg_loss", "kl_loss", "vf_loss", "router_aux_loss", "distillation/loss")
LARGEST_METRIC = float(np.finfo(np.float32).max)  # Loggers store fp32, and a mean of larger values could overflow.


def update_metrics(result: Batch, mini: Batch) -> dict[str, float]:
    sums = {name: float(col.sum(dtype=float)) for name, col in result.columns.items() if isinstance(col, np.ndarray)}
    tokens = max(int(mini["tokens"].sum()), 1)
    means = {name: total if name in LOSSES else total / tokens for name, total in sums.items()}
    unclipped = {"pg_clipfrac": 0.0, "pg_clipfrac_lower": 0.0} if "pg_loss" in sums else {}
    loads = {name: value for name, value in result.meta.items() if name.startswith("expert_load/")}
    return unclipped | means | loads | {"grad_norm": result.meta["grad_norm"]}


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


def batch_metrics(batch: Batch, context: RunContext) -> dict[str, float]:
    config, mask = context.config, batch["loss_mask"]
    names = ["advantages", "returns", *["values"] * config.uses_critic]
    per_token = {name: batch[name].where(mask).values for name in names}
    spreads = {f"critic/{name}": values for name, values in per_token.items()}
    spreads |= {"critic/score": batch["score"], "critic/rewards": batch["reward"]}
    metrics = {f"reward/{name}": float(np.nanmean(values)) for name, values in numeric_extras(batch).items()}
    for name, limit in (("prompt", config.data.max_prompt_length), ("response", config.data.max_response_length)):
        lengths = spreads[f"{name}_length"] = batch[f"{name}_ids"].lengths
        metrics[f"{name}_length/clip_ratio"] = float((lengths == limit).mean())
    metrics["perf/total_num_tokens"] = int(spreads["prompt_length"].sum() + spreads["response_length"].sum())
    if context.inputs.agent:
        spreads["response_length"] = mask.where(mask).lengths
        metrics |= episode_metrics(batch)
    metrics |= spreads_of(spreads)
    if unknown := int((batch["response_ids"].values >= context.vocabulary_size).sum()):
        metrics["response/unknown_tokens"] = unknown
    if config.uses_critic:
        unexplained = (per_token["returns"] - per_token["values"]).var()
        metrics["critic/vf_explained_var"] = float(1 - unexplained / (per_token["returns"].var() + 1e-5))
    return metrics


def episode_metrics(batch: Batch) -> dict[str, float]:
    """For runs with tools or an environment."""
    records, endings = (
        [one.interaction for one in batch["trajectory"]],
        [one.finish_reason for one in batch["trajectory"]],
    )
    names = ("num_turns", "seconds", "calls", "failed_calls", "cut_results", "restarts")
    turns, seconds, calls, failed, cut, restarts = (np.array([getattr(one, name) for one in records]) for name in names)
    metrics = spreads_of({"num_turns": turns, "training/num_turns": turns, "timing_s/agent_loop/tool_calls": seconds})
    metrics["response_length/clip_ratio"] = endings.count("length") / len(batch)
    metrics["episodes/max_turns_ratio"] = endings.count("max_turns") / len(batch)
    metrics["episodes/restarted"] = int(np.count_nonzero(restarts))
    if any(record.has_tools for record in records):
        metrics["tools/call_frequency"] = float(calls.mean())
        metrics["tools/failure_frequency"] = float(failed.sum() / max(calls.sum(), 1))
        metrics["tools/truncation_frequency"] = float(cut.sum() / max(calls.sum(), 1))
    return metrics


def staleness_metrics(batch: Batch, step: int) -> dict[str, float]:
    """A trajectory's staleness counts from its newest token, and its worst staleness from its oldest."""
    oldest, newest = batch["oldest_version"], batch["newest_version"]
    series = {"spans": newest - oldest + 1, "staleness": step - 1 - newest, "staleness_worst": step - 1 - oldest}
    return spreads_of({f"training/off_policy/trajectory_{name}": values for name, values in series.items()})


def pace_metrics(metrics: dict[str, float], config: Config, step: int, epoch: int) -> dict[str, float]:
    seconds, trainer = metrics["timing_s/step"], config.trainer
    devices = trainer.world_size + trainer.v1.is_separate * prod(config.rollout_layout)
    return {
        "perf/time_per_step": seconds,
        "perf/throughput": metrics["perf/total_num_tokens"] / seconds / devices,
        "training/global_step": step,
        "training/epoch": epoch,
    }


def spreads_of(series: dict[str, np.ndarray]) -> dict[str, float]:
    kinds = ("mean", "max", "min")
    return {f"{name}/{kind}": float(getattr(values, kind)()) for name, values in series.items() for kind in kinds}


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
