"""Checks every target, evaluates them in turn, and writes the responses, the summaries and their comparison."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from verl_lite.config.loading import config_to_yaml
from verl_lite.config.schema import Config
from verl_lite.config.secrets import has_literal_secret
from verl_lite.episodes.episode import Group
from verl_lite.errors import CheckpointError, ConfigError
from verl_lite.evaluation.sampling import sample_targets
from verl_lite.evaluation.targets import Target, short_names
from verl_lite.preflight import run_preflight
from verl_lite.reward.results import plain
from verl_lite.run.context import RunContext
from verl_lite.run.files import as_lines
from verl_lite.run.run_folder import RunFolder
from verl_lite.tracking.statistics import mean_of, paired_difference, summarize
from verl_lite.trainer.identity import checkpoint_contents
from verl_lite.trainer.validation import AnswersBySource, answers_in
from verl_lite.utils.redaction import one_line, redact_values
from verl_lite.utils.streams import write_line

SUMMARY, COMPARISON, RESPONSES = "summary.json", "comparison.json", "responses.jsonl"


class Evaluation:
    """One target's files go into `out` itself. With several, each has a folder there."""

    def __init__(self, targets: list[Target], configs: list[Config], out: Path) -> None:
        _check_out(out, targets)
        self._name_of = dict(zip((target.path for target in targets), short_names(targets), strict=True))
        self._batches: list[tuple[RunContext, list[Target]]] = []
        for config, same in groupby(zip(targets, configs, strict=True), lambda pair: pair[1]):
            context, some = (
                run_preflight(config.with_values({"trainer.default_local_dir": str(out)})).context,
                [t for t, _ in same],
            )
            _check_identities(context, some)
            self._batches.append((context, sorted(some, key=lambda target: target.manifest is not None)))
        self._answers: dict[str, AnswersBySource] = {}
        self._summaries: dict[str, dict[str, Any]] = {}

    def run(self) -> None:
        first = self._batches[0][0].config
        with (folder := RunFolder(first.trainer)).held():
            folder.write_config(config_to_yaml(first), has_literal_secret(first))
            for context, targets in self._batches:
                sample_targets(context, targets, folder, partial(self._record, context, folder))
            comparison = self._comparison()
            if comparison:
                _write_json(folder, SUMMARY, {name: self._summaries[name] for name in self._name_of.values()})
                _write_json(folder, COMPARISON, comparison)
        write_line(
            "\n".join([*self._table(comparison), f"\nThe responses and {SUMMARY} are in {folder.path}."]), sys.stdout
        )

    def _record(self, context: RunContext, folder: RunFolder, target: Target, groups: list[Group]) -> None:
        config = context.config
        name = self._name_of[target.path]
        answers = self._answers.setdefault(name, answers_in(groups))
        n = config.actor_rollout_ref.rollout.val_kwargs.n
        self._summaries[name] = {
            source: summarize(list(prompts.values()), n, config.trainer.pass_threshold)
            for source, prompts in answers.items()
        }
        place = name if len(self._name_of) > 1 else ""
        (folder.path / place).mkdir(exist_ok=True)
        folder.write(
            os.path.join(place, RESPONSES), as_lines(map(redact_values, _lines(groups, context.inputs.tokenizer)))
        )
        _write_json(folder, os.path.join(place, SUMMARY), self._summaries[name])

    def _comparison(self) -> dict[str, Any]:
        """Each later target against the first, on the prompts that both answered."""
        (baseline, *others), comparison = self._name_of.values(), {}
        for name in others:
            comparison[name] = by_source = dict[str, Any]()
            for source, theirs in self._answers[name].items():
                ours = self._answers[baseline].get(source, {})
                if shared := [origin for origin in theirs if origin in ours]:
                    before, after = ([mean_of(answers[origin]) for origin in shared] for answers in (ours, theirs))
                    by_source[source] = {"against": baseline} | paired_difference(before, after)
        return comparison

    def _table(self, comparison: dict[str, Any]) -> Iterator[str]:
        for source in dict.fromkeys(source for summary in self._summaries.values() for source in summary):
            yield f"\n{one_line(source)}"
            for name in (name for name in self._name_of.values() if source in self._summaries[name]):
                summary, change = self._summaries[name][source], comparison.get(name, {}).get(source, {})
                figures = [f"mean {summary['mean']:.3f} ± {summary['stderr'] or 0:.3f}"]
                figures += [f"{key} {value:.3f}" for key, value in summary.items() if "@" in key]
                figures += [f"length {summary['length_mean']:.0f}", f"cut off {summary['cut_off']:.0%}"]
                figures.append(f"{summary['prompts']} prompts")
                if interval := change.get("interval"):
                    low, high = interval
                    figures.append(
                        f"change {change['difference']:+.3f} [{low:+.3f}, {high:+.3f}] on {change['prompts']}"
                    )
                yield "  ".join(["", one_line(name).ljust(max(map(len, self._name_of.values()))), *figures])


def _check_out(out: Path, targets: list[Target]) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is not an empty folder. Choose another --out, so that nothing is overwritten.")
    for target in targets:
        if out.resolve().is_relative_to(Path(target.path).resolve()):
            raise ConfigError(f"--out {out} lies inside {target.path}, which an evaluation leaves as it is.")


def _check_identities(context: RunContext, targets: list[Target]) -> None:
    """A checkpoint holds only the weights that were trained, so the rest must come from the same model."""
    ours = checkpoint_contents(context).identity
    for target in targets:
        for name in ("model", "trained weights") if target.manifest else ():
            if (saved := target.manifest and target.manifest.identity[name]) and saved["fingerprint"] != ours[name][
                "fingerprint"
            ]:
                raise CheckpointError(
                    f"{target.path} has the {name} {saved['shown']}, not {ours[name]['shown']}. Name its base model in "
                    "actor_rollout_ref.model.path, or run `verl-lite export` and evaluate the export."
                )


def _lines(groups: list[Group], tokenizer: Any) -> Iterator[dict[str, Any]]:
    """A line for each sequence."""
    for number, group in enumerate(groups):
        for episode in group.episodes:
            prompt = episode.prompt
            for sequence in episode.sequences:
                line = {
                    "uid": number,
                    "row": prompt.origin,
                    "data_source": prompt.label,
                    "input": tokenizer.decode(prompt.ids.tolist(), skip_special_tokens=True),
                    "output": episode.text,
                    "ground_truth": plain(prompt.ground_truth),
                    "score": episode.score.value,
                    "finish_reason": episode.finish_reason,
                    "messages": plain(episode.messages),
                    "prompt_ids": sequence.context.tokens.tolist(),
                    "response_ids": sequence.tokens.tolist(),
                    "response_mask": sequence.loss_mask.astype(int).tolist(),
                }
                yield line | {name: value for name, value in episode.score.extras.items() if name not in line}


def _write_json(folder: RunFolder, name: str, content: dict[str, Any]) -> None:
    folder.write(name, json.dumps(content, indent=2) + "\n")
