"""A validation's metrics, under verl's names, and the statistics that `verl-lite eval` reports too."""

from collections import defaultdict

import numpy as np

from verl_lite.config.schema import Config
from verl_lite.episodes.episode import Episode, Group, episodes_of
from verl_lite.tracking.statistics import Answer, summarize
from verl_lite.trainer.metrics import numeric_extras, spreads_of

SKIPPED = "val-aux/skipped_ratio"
# For each data source, the answers to each prompt, which is known by its origin.
AnswersBySource = dict[str, dict[str, list[Answer]]]


def answers_in(groups: list[Group]) -> AnswersBySource:
    found: AnswersBySource = {}
    for episode in episodes_of(groups):
        by_prompt = found.setdefault(episode.prompt.label, {})
        by_prompt.setdefault(episode.prompt.origin, []).append(_as_answer(episode))
    return found


def _as_answer(episode: Episode) -> Answer:
    score = episode.score
    acc = score.extras.get("acc")
    return Answer(
        value=float(acc) if isinstance(acc, int | float) else score.value,
        score=score.value,
        prediction=score.extras.get("pred"),
        length=episode.sampled_tokens,
        was_cut_off=episode.finish_reason == "length",
    )


def validation_metrics(groups: list[Group], config: Config) -> dict[str, float]:
    """By data source. The core metric is `acc` where the reward gives one, and otherwise the score."""
    n = config.actor_rollout_ref.rollout.val_kwargs.n
    turns = [episode.interaction.num_turns for episode in episodes_of(groups) if episode.interaction]
    metrics = spreads_of({"val-aux/num_turns": np.array(turns)}) if turns else {}
    if skipped := sum(group.skipped for group in groups):
        metrics[SKIPPED] = skipped / (skipped + len(episodes_of(groups)))

    groups_by_source = defaultdict[str, list[Group]](list)
    for group in groups:
        if group.episodes:
            groups_by_source[group.episodes[0].prompt.label].append(group)

    for source, answers in answers_in(groups).items():
        series = _series_of(episodes_of(groups_by_source[source]))
        core = "acc" if "acc" in series else "reward"
        for name, values in series.items():
            section = "val-core" if name == core else "val-aux"
            by_prompt = _by_prompt(values, groups_by_source[source])
            metrics[f"{section}/{source}/{name}/mean@{n}"] = float(np.mean([one.mean() for one in by_prompt]))
            if n > 1:
                metrics[f"{section}/{source}/{name}/best@{n}"] = float(np.mean([one.max() for one in by_prompt]))

        summary = summarize(list(answers.values()), n, config.trainer.pass_threshold)
        names = {name: f"{core}/{name}" for name in summary if "@" in name}
        names["stderr"] = f"{core}/stderr@{n}"
        names["length_mean"] = "response_length/mean"
        names["length_max"] = "response_length/max"
        names["cut_off"] = "response_length/clip_ratio"
        metrics |= {f"val-aux/{source}/{new}": summary[old] for old, new in names.items() if summary[old] is not None}
    return metrics


def _series_of(episodes: list[Episode]) -> dict[str, np.ndarray]:
    """The score and its numeric components, with a value for each episode."""
    series = numeric_extras([episode.score.extras for episode in episodes])
    if "acc" in series:
        series |= numeric_extras([{"acc": episode.score.component("acc")} for episode in episodes])
    series["reward"] = np.array([episode.score.value for episode in episodes])
    return series


def _by_prompt(values: np.ndarray, groups: list[Group]) -> list[np.ndarray]:
    """Each prompt's known values. A prompt with none is left out."""
    ends = np.cumsum([len(group.episodes) for group in groups])
    known = [own[~np.isnan(own)] for own in np.split(values, ends[:-1])]
    return [own for own in known if len(own)]
