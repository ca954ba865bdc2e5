"""Looks keys, values and `${...}` references up in the tables of verl_keys.py."""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from verl_lite.config import verl_keys
from verl_lite.config.keys import FIELDS, SECTIONS, in_schema, lineage, map_strings
from verl_lite.config.schema import Config
from verl_lite.config.verl_keys import Unsupported
from verl_lite.config.violations import Violation, as_text

# The start of an interpolation that no backslash escapes: its opening, its leading dots and its key.
REFERENCE = re.compile(r"((?<!\\)(?:\\\\)*\$\{\s*(?:oc\.select:\s*)?)(\.*)(\w[\w.]*)(?=\s*[},\[])")
# What other trainers, or a guess, call our keys. No spelling leads from these names to ours.
OTHER_NAMES = {
    "actor_rollout_ref.rollout.n": (
        "n_samples",
        "n_samples_per_prompt",
        "num_samples",
        "num_generations",
        "group_size",
    ),
    "algorithm.norm_adv_by_std_in_grpo": ("grpo_use_std", "scale_rewards", "no_advantage_std_norm"),
    "actor_rollout_ref.actor.optim.lr": ("learning_rate",),
    "data.max_response_length": ("max_completion_length", "max_new_tokens"),
    "trainer.total_training_steps": ("max_steps",),
    "trainer.total_epochs": ("num_train_epochs", "num_epochs", "epochs"),
    "trainer.save_freq": ("save_steps",),
    "trainer.test_freq": ("eval_steps", "eval_freq", "val_freq"),
    "trainer.default_local_dir": ("output_dir",),
}
LEAST_LIKENESS = 0.8


def expand(patterns: str) -> list[str]:
    """'a.{b,c} d' -> ['a.b', 'a.c', 'd']."""
    keys = []
    for pattern in patterns.split():
        group = re.search(r"\{([^{}]*)\}", pattern)
        if group:
            options = (pattern[: group.start()] + option + pattern[group.end() :] for option in group[1].split(","))
            keys += expand(" ".join(options))
        else:
            keys.append(pattern)
    return list(dict.fromkeys(keys))


NEW_NAMES = {old: new for patterns, new in verl_keys.RENAMED.items() for old in expand(patterns)}
TREATMENTS: dict[str, str | Unsupported] = {
    **{key: why for why, patterns in verl_keys.NO_EFFECT.items() for key in expand(patterns)},
    **{key: entry for entry in verl_keys.UNSUPPORTED for key in expand(entry.keys)},
}


def _longest_match(table: Mapping[str, Any], key: str) -> str | None:
    return next((prefix for prefix in lineage(key) if prefix in table), None)


def current_name(key: str) -> str:
    while old := _longest_match(NEW_NAMES, key):
        key = NEW_NAMES[old] + key.removeprefix(old)
    return key


def treatment_of(key: str) -> str | Unsupported | None:
    """For a current name: why it has no effect, or the feature it belongs to. None for our keys and unknown ones."""
    if key in FIELDS or (key.startswith("ray_kwargs.") and in_schema(key)):  # The tables cover the keys beside them.
        return None
    if key.endswith("._target_") and not in_schema(key):
        return "they name verl's own classes"
    match = _longest_match(TREATMENTS, re.sub(r"(?<=^distillation\.teacher_models\.)[^.]+", "NAME", key))
    return TREATMENTS[match] if match else None


def rename_references(value: Any, written_under: str) -> Any:
    """Make each `${...}` absolute, since the value may move to another section, and give it its current name."""

    def rename(reference: re.Match[str]) -> str:
        opening, dots, key = reference.groups()
        parents = written_under.split(".")[: -len(dots)] if dots else []
        return opening + current_name(".".join([*parents, key]))

    return map_strings(value, lambda text: REFERENCE.sub(rename, text))


def referenced_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """verl's defaults for the keys outside the schema that these values refer to, where the tables hold one."""
    entries = {key: treatment_of(key) for _, _, key in REFERENCE.findall(repr(list(values.values())))}
    unsupported = {key: entry for key, entry in entries.items() if isinstance(entry, Unsupported)}
    return {key: entry.harmless[0] for key, entry in unsupported.items() if entry.harmless}


def current_value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [current_value(key, item) for item in value]
    return value if isinstance(value, dict) else verl_keys.RENAMED_VALUES.get(key, {}).get(value, value)


def unsupported_value(key: str, value: Any) -> str | None:
    feature = verl_keys.UNSUPPORTED_VALUES.get(key, {}).get(str(value))
    return feature and f"{feature} is not supported."


def check_unsupported(
    name: str, value: Any, entry: Unsupported, config: Config, from_file: bool
) -> Iterator[Violation]:
    if value is None or value == {} or (entry.harmless_if and entry.harmless_if(value, config)):
        return
    if value in entry.harmless and (from_file or not value or not entry.harmless_only_in_files):
        return
    yield Violation(name, f"{entry.feature} is not supported (the value is {as_text(value)}). {entry.advice}".strip())


def unknown_key(name: str) -> Violation:
    if current_name(name) in SECTIONS:
        return Violation(name, "this is a section, so it takes keys and not a value.")
    known = [*FIELDS, *NEW_NAMES]
    misplaced = [key for key in FIELDS if key.endswith(f".{name}")]
    same_leaf = [key for key in known if _leaf(key) == _leaf(name)]
    # Long keys share most of their letters, so the last part must be alike too.
    alike = [key for key in (*known, *TREATMENTS) if _is_misspelt(_leaf(name), _leaf(key))]
    near = (
        misplaced[:3]
        or get_close_matches(current_name(name), alike, n=1, cutoff=0.93)
        or get_close_matches(name, same_leaf, n=1, cutoff=0.3)
        or [key for key, others in OTHER_NAMES.items() if _leaf(name) in others]
        or get_close_matches(current_name(name), [key for key in alike if key in known], n=1)
    )
    return Violation(name, "unknown key. " + (f"Did you mean {' or '.join(near)}?" if near else "See docs/config.md."))


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _is_misspelt(given: str, name: str) -> bool:
    """A short name with two letters swapped has little else in common, and a name may also lack its last words."""
    is_alike = SequenceMatcher(None, given, name).ratio() >= LEAST_LIKENESS
    return is_alike or sorted(given) == sorted(name) or name.startswith(f"{given}_")
