"""A step's metrics, under verl's names."""

import time
from collections import defaultdict
from math import prod
from statistics import fmean

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.schema import Config
from verl_lite.episodes.episode import Episode, Group, episodes_of
from verl_lite.episodes.interaction import Interaction
from verl_lite.episodes.router import Usage
from verl_lite.rollout.interface import KEPT_COUNT, VERSIONS

# These come from the workers already weighted. The other statistics are means over the tokens that were trained on.
LOSSES = ("pg_loss", "kl_loss", "vf_loss", "router_aux_loss", "distillation/loss")
# Loggers store fp32, and a mean of larger values could overflow.
LARGEST_METRIC = float(np.finfo(np.float32).max)


def update_metrics(result: Batch, mini: Batch) -> dict[str, float]:
    """`result` holds each row's sums, from one update on `mini`."""
    tokens = max(int(mini["tokens"].sum()), 1)
    metrics = {"pg_clipfrac": 0.0, "pg_clipfrac_lower": 0.0} if "pg_loss" in result else {}
    for name, sums in result.columns.items():
        total = float(sums.sum(dtype=float))
        metrics[name] = total if name in LOSSES else total / tokens
    metrics |= {
        name: value for name, value in result.meta.items() if name.startswith(("expert_load/", "router_replay/"))
    }
    metrics["grad_norm"] = result.meta["grad_norm"]
    return metrics


def episode_metrics(episodes: list[Episode], config: Config) -> dict[str, float]:
    """The reward's components, and the lengths of prompts and responses."""
    components = numeric_extras([episode.score.extras for episode in episodes])
    metrics = {f"reward/{name}": float(np.nanmean(values)) for name, values in components.items()}

    prompt_lengths = np.array([len(episode.prompt.ids) for episode in episodes])
    response_lengths = np.array([episode.sampled_tokens for episode in episodes])
    metrics |= spreads_of({"prompt_length": prompt_lengths, "response_length": response_lengths})
    metrics["prompt_length/clip_ratio"] = float((prompt_lengths == config.data.max_prompt_length).mean())
    metrics["response_length/clip_ratio"] = float((response_lengths == config.data.max_response_length).mean())
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    metrics["perf/total_num_tokens"] = sum([len(one.context) + len(one.tokens) for one in sequences])

    if config.kept_width:
        counts = np.concatenate([one.columns[KEPT_COUNT][one.loss_mask] for one in sequences])
        metrics["kept_tokens/mean"] = float(counts.sum() / max(1, np.count_nonzero(counts)))
        metrics["kept_tokens/overflow_ratio"] = float((counts == 0).mean())

    records = [episode.interaction for episode in episodes if episode.interaction]
    if records:
        metrics["response_length/clip_ratio"] = fmean(one.finish_reason == "length" for one in episodes)
        metrics["episodes/max_turns_ratio"] = fmean(one.finish_reason == "max_turns" for one in episodes)
        metrics |= _turn_metrics(records) | _tool_metrics(records)
    if any(record.outcome for record in records):
        metrics |= spreads_of({"episodes/sequences": np.array([len(episode.sequences) for episode in episodes])})
    if config.data.sources:
        metrics["response_length/clip_ratio"] = fmean(one.finish_reason == "length" for one in episodes)
    return metrics


def source_metrics(groups: list[Group], config: Config) -> dict[str, float]:
    """For each source of a mix. One that has no prompt in this step has only its count."""
    metrics: dict[str, float] = {}
    for name in config.data.sources:
        own_groups = [group for group in groups if group.episodes and group.episodes[0].prompt.source == name]
        episodes = episodes_of(own_groups)
        own: dict[str, float] = {"prompts": len(own_groups)}
        if episodes:
            components = numeric_extras([episode.score.extras for episode in episodes])
            own |= {f"reward/{key}": float(np.nanmean(values)) for key, values in components.items()}
            own |= spreads_of({"score": np.array([episode.score.value for episode in episodes])})
            own["response_length/mean"] = fmean(episode.sampled_tokens for episode in episodes)
            own["response_length/clip_ratio"] = fmean(episode.finish_reason == "length" for episode in episodes)
        records = [episode.interaction for episode in episodes if episode.interaction]
        if records:
            own |= {"num_turns/mean": fmean(record.num_turns for record in records)} | _tool_metrics(records)
        metrics |= {f"sources/{name}/{key}": value for key, value in own.items()}
    return metrics


def _turn_metrics(records: list[Interaction]) -> dict[str, float]:
    turns = np.array([record.num_turns for record in records])
    seconds = np.array([record.seconds for record in records])
    metrics = spreads_of({"num_turns": turns, "training/num_turns": turns, "timing_s/agent_loop/tool_calls": seconds})
    metrics["episodes/restarted"] = sum(record.restarts > 0 for record in records)
    for cause in ("max_turn_length", "overflow"):
        metrics[f"episodes/{cause}_ratio"] = fmean(record.ended_by == cause for record in records)
    return metrics


def _tool_metrics(records: list[Interaction]) -> dict[str, float]:
    """A tool's or an environment's own metric is the mean over the calls that gave it."""
    reported = defaultdict[str, list[float]](list)
    for record in records:
        for name, value in record.tool_metrics:
            reported[f"tools/{name}"].append(value)
        for name, value in record.environment_metrics:
            reported[f"environment/{name}"].append(value)
    metrics = {name: fmean(values) for name, values in reported.items()}
    if any(record.has_tools for record in records):
        calls = sum(record.calls for record in records)
        metrics["tools/call_frequency"] = calls / len(records)
        metrics["tools/failure_frequency"] = sum(record.failed_calls for record in records) / max(calls, 1)
        metrics["tools/truncation_frequency"] = sum(record.cut_results for record in records) / max(calls, 1)
    return metrics


def staleness_metrics(episodes: list[Episode], step: int) -> dict[str, float]:
    """An episode's staleness counts from its newest token, and its worst staleness from its oldest."""
    oldest = np.array([min(one.columns[VERSIONS][0] for one in episode.sequences) for episode in episodes])
    newest = np.array([max(one.columns[VERSIONS][-1] for one in episode.sequences) for episode in episodes])
    series = {"spans": newest - oldest + 1, "staleness": step - 1 - newest, "staleness_worst": step - 1 - oldest}
    return spreads_of({f"training/off_policy/trajectory_{name}": values for name, values in series.items()})


def pace_metrics(step_metrics: dict[str, float], usage: Usage, config: Config) -> dict[str, float]:
    """How fast the step and its rollout went. `usage` is the rollout's work during the step."""
    mode = config.trainer.v1
    step_seconds = step_metrics["timing_s/step"]
    gen_seconds = step_metrics.get("timing_s/gen", 0.0)
    devices = config.trainer.world_size + (prod(config.rollout_layout) if mode.is_separate else 0)
    generating_seconds = step_seconds if mode.is_async else gen_seconds
    rollout_worker_seconds = 0.0 if mode.is_separate else usage.longest_seconds
    metrics = {
        "timing_s/gen": gen_seconds,
        "timing_s/update_weights": step_metrics.get("timing_s/update_weights", 0.0),
        "perf/peak_memory_gb/gen": usage.peak_memory_gb,
        "perf/worker_seconds": step_metrics.get("perf/worker_seconds", 0.0) + rollout_worker_seconds,
        "perf/generated_tokens_per_second": step_metrics["perf/generated_tokens"] / generating_seconds,
        "perf/time_per_step": step_seconds,
        "perf/throughput": step_metrics["perf/total_num_tokens"] / step_seconds / devices,
    }
    if config.actor_rollout_ref.rollout.name == "hf":
        for name in ("prefill_tokens", "draft_tokens", "accepted_draft_tokens"):
            metrics[f"perf/{name}"] = usage.counters[name]
    if usage.unknown_tokens:
        metrics["response/unknown_tokens"] = usage.unknown_tokens
    if mode.is_async:
        metrics["perf/idle_share/trainer"] = (gen_seconds + step_metrics["timing_s/reward"]) / step_seconds
        metrics["perf/idle_share/rollout"] = max(0, 1 - usage.mean_seconds / (time.perf_counter() - usage.start))
    return metrics


def spreads_of(series: dict[str, np.ndarray]) -> dict[str, float]:
    metrics = {}
    for name, values in series.items():
        metrics[f"{name}/mean"] = float(values.mean())
        metrics[f"{name}/max"] = float(values.max())
        metrics[f"{name}/min"] = float(values.min())
    return metrics


def numeric_extras(extras_of_episodes: list[dict[str, object]]) -> dict[str, np.ndarray]:
    """The reward's other keys that hold numbers, with NaN where an episode has none."""
    series: dict[str, np.ndarray] = {}
    for number, extras in enumerate(extras_of_episodes):
        for name, value in extras.items():
            if isinstance(value, int | float) and abs(value) <= LARGEST_METRIC:
                if name not in series:
                    series[name] = np.full(len(extras_of_episodes), np.nan)
                series[name][number] = value
    return series
