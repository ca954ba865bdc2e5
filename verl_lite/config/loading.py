"""From a config file and overrides to a checked Config, and back to YAML."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from verl_lite.config import mix_rules, relaunch, secrets, verl_names
from verl_lite.config.fields import References
from verl_lite.config.keys import (
    FIELDS,
    OPEN_DICTS,
    SECTIONS,
    followed_key,
    in_schema,
    lineage,
    map_strings,
    nest,
    value_in,
)
from verl_lite.config.multi_turn import VERIFIERS_PREFIX
from verl_lite.config.off_policy import CORRECTION, MODE
from verl_lite.config.plan import plan_rollout
from verl_lite.config.references import Placeholders, escape, unresolved
from verl_lite.config.rules import find_violations
from verl_lite.config.schema import Config
from verl_lite.config.sources import Setting, find_file, first_line, read_settings
from verl_lite.config.verl_keys import Unsupported
from verl_lite.config.violations import Violation, as_text, refuse
from verl_lite.resources import shipped_folder
from verl_lite.utils.redaction import one_line

logger = logging.getLogger("verl_lite")
setup_globals()  # Hydra's own resolvers, such as `${now:%H-%M}`.
OmegaConf.register_new_resolver("configs_dir", lambda: str(shipped_folder("configs")), replace=True)

# A current name -> the settings in force for it, one for each name that it was given under.
Chosen = dict[str, list[Setting]]
BAD_INTERPOLATION = (OmegaConfBaseException, RecursionError)


def _default_of(key: str) -> Any:
    """A key that follows another has a reference to it as its default."""
    leader = followed_key(key)
    return f"${{{leader}}}" if leader else FIELDS[key].default


DEFAULTS = {key: _default_of(key) for key in FIELDS}


def load_config(
    overrides: Sequence[str] = (), config_name: str = "ppo_trainer", config_path: str | Path | None = None
) -> Config:
    """Apply Hydra-style `overrides` to a preset or a file. Raises a ConfigError that lists every problem.

    >>> load_config(["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=8"]).uses_critic
    False
    """
    file = find_file(config_name, config_path)
    return config_of(*read_settings(overrides, file), file)


def config_of(settings: list[Setting], violations: list[Violation], file: Path) -> Config:
    """`violations` are those that reading the settings has found."""
    for setting in settings:  # A refusal may quote any of them.
        secrets.remember_literals(setting.value, setting.name)
    secrets.remember_variables({verl_names.current_name(setting.name): setting.value for setting in settings})

    chosen = _choose(settings, violations)
    relocation = _relocate(chosen, settings, file)

    faults: dict[str, Violation] = {}
    tree = _interpolation_tree(chosen, faults)
    values = _resolve(chosen, tree, faults)
    config = _with_rows_of_verifiers(_validate(values, chosen, faults), chosen)

    violations += faults.values()
    violations += _unsupported_settings(config, chosen, values)
    for violation in find_violations(config):
        # A faulty key is at its default in `config`, so what the rules say about it would mislead.
        if faults.keys().isdisjoint(_keys_named_in(violation)):
            violations.append(violation)
    refuse(violations)

    config = _with_default_correction(config, chosen)
    config = config.with_references(_references(config, tree))
    secrets.remember_secrets(config)
    if relocation:
        logger.warning(relocation)
    for notice in _notices(config, chosen):
        logger.warning(notice)
    return config


def config_to_yaml(config: Config) -> str:
    """YAML that `load_config` reads back to an equal Config. It holds literal secrets, and `${oc.env:...}` as such."""
    tree = unresolved(config)
    return relaunch.header_for(tree["trainer"]["default_local_dir"]) + as_yaml(tree)


def as_yaml(tree: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(tree))


def _choose(settings: list[Setting], violations: list[Violation]) -> Chosen:
    """Later settings replace earlier ones, but two names within the file or within the overrides are both kept."""
    chosen: Chosen = {}
    for setting in settings:
        key = verl_names.current_name(setting.name)
        value = verl_names.rename_references(setting.value, setting.name)
        is_empty_section = key in SECTIONS and value in (None, {})
        if not (in_schema(key) or verl_names.treatment_of(key) or is_empty_section):
            violations.append(verl_names.unknown_key(setting.name))
            continue

        is_unset = setting.value is None and (key != setting.name or key in SECTIONS or key in OPEN_DICTS)
        earlier = chosen.get(key, [])
        aliases = [other for other in earlier if other.from_file == setting.from_file and other.name != setting.name]
        if setting.resets or (is_unset and not aliases and not setting.from_file):
            chosen = {other: kept for other, kept in chosen.items() if key not in lineage(other)}
        elif not (is_unset or _adds_nothing(key, setting.name, value)):
            chosen[key] = [replace(setting, value=value), *aliases]
    return chosen


def _adds_nothing(key: str, name: str, value: Any) -> bool:
    """An empty section, or an old name that only points at the new one, as in verl's own files."""
    if value == {}:
        return key in SECTIONS or key in OPEN_DICTS
    return name != key and bool(re.fullmatch(rf"\$\{{(oc\.select:)?{re.escape(key)}(,[^}}]*)?\}}", str(value)))


def _relocate(chosen: Chosen, settings: list[Setting], file: Path) -> str | None:
    """Point a saved config at the run folder that it lies in, or that the overrides name. Returns the notice."""
    key = relaunch.RUN_FOLDER
    in_file = _choose([setting for setting in settings if setting.from_file], [])
    if key not in in_file:
        return None
    enclosing_run = relaunch.run_around(file, in_file[key][0].value)
    if not enclosing_run:
        return None

    saved = _resolve_leniently(in_file)
    given = _resolve_leniently(chosen)
    is_overridden = chosen.get(key) != in_file[key]
    old = saved.get(key)
    new = given.get(key) if is_overridden else str(enclosing_run)
    if not (isinstance(old, str) and isinstance(new, str)):
        return None  # The refusal follows.
    old = os.path.abspath(os.path.expanduser(old))
    new = os.path.abspath(os.path.expanduser(new))
    if os.path.realpath(old) == os.path.realpath(new):
        return None

    moved = []
    new_paths = relaunch.moved_paths(saved, old, new) | {key: new}
    for name, value in new_paths.items():
        if chosen.get(name) == in_file.get(name):  # A path that an override gives stays where it is.
            chosen[name] = [Setting(name, map_strings(value, escape), from_file=True)]
            moved.append(name)
    if not is_overridden:
        return one_line(f"{file.name} was saved in {old}, but the run goes on in {new}. Set {key} to choose a folder.")
    if moved:
        return one_line(f"{' and '.join(moved)} lay inside {old}, and will now be inside {new}.")
    return None


def _resolve_leniently(chosen: Chosen) -> dict[str, Any]:
    """The values that can be filled in. The faults of the others are not recorded."""
    tree = _interpolation_tree(chosen, faults={})
    return _resolve(chosen, tree, faults={})


def _resolve(chosen: Chosen, tree: DictConfig, faults: dict[str, Violation]) -> dict[str, Any]:
    """The value of each key that matters, with `${...}` filled in."""
    values = {}
    for key in DEFAULTS | chosen:
        if key in faults or isinstance(verl_names.treatment_of(key), str):
            continue
        settings = chosen.get(key) or [Setting(key, DEFAULTS[key])]
        try:
            first, *others = [verl_names.current_value(key, _fill_in(setting.value, tree)) for setting in settings]
        except BAD_INTERPOLATION as error:
            cause = "it needs a value" if isinstance(error, MissingMandatoryValue) else first_line(error)
            if key in chosen:  # Otherwise it only follows the key that is at fault.
                faults[key] = Violation(settings[0].name, f"cannot fill in {_shown(settings[0])}: {cause}")
            continue
        if any(other != first for other in others):
            names = " and ".join(f"{setting.name}={_shown(setting)}" for setting in reversed(settings))
            faults[key] = Violation(key, f"{names} are names of one setting, with different values. Keep one.")
        else:
            values[key] = first
    return values


def _shown(setting: Setting) -> str:
    return as_text(secrets.masked(setting.value, setting.name))


def _interpolation_tree(chosen: Chosen, faults: dict[str, Violation]) -> DictConfig:
    """What `${...}` can refer to: the defaults, and every setting whose own syntax is sound."""
    given = {}
    for key, (setting, *_) in chosen.items():
        try:
            if "{" in str(setting.value):
                OmegaConf.create([setting.value])  # Refuses a malformed `${`, and a dict key such as null.
            given[key] = setting.value
        except BAD_INTERPOLATION as error:
            faults[key] = Violation(setting.name, f"bad interpolation or dict: {first_line(error)}")
    return OmegaConf.create(nest(verl_names.referenced_defaults(given) | DEFAULTS | given))


def _fill_in(value: Any, tree: DictConfig) -> Any:
    if "${" not in str(value) and value != "???":
        return value
    # One value at a time, so that a fault is reported for the key that holds it.
    holder: Any = OmegaConf.to_container(OmegaConf.create([value], tree), resolve=True, throw_on_missing=True)
    return holder[0]


def _references(config: Config, tree: DictConfig) -> References:
    """Fill everything in once more, but for the environment's variables."""
    settings = OmegaConf.to_container(tree)
    if "oc.env" not in str(settings):
        return References()
    placeholders = Placeholders()
    without_variables = OmegaConf.create(map_strings(settings, placeholders.insert) | placeholders.as_settings())
    OmegaConf.copy_cache(tree, without_variables)  # `${now:...}` keeps its time.
    loaded = config.model_dump()
    by_key = {}
    for key in FIELDS:
        written = value_in(settings, key)
        if "${" not in str(written):
            continue
        value = _fill_in(written, tree)
        with suppress(*BAD_INTERPOLATION):
            partly_filled = map_strings(_fill_in(f"${{{key}}}", without_variables), placeholders.restore)
            if partly_filled == map_strings(value, escape):
                continue
            # A resolver may need the variable's value, as in `${oc.decode:${other.key}}`. Then all stays as written.
            if _fill_in(partly_filled, tree) == value:
                written = partly_filled
        by_key[key] = written, value_in(loaded, key)
    return References(by_key)


def _validate(values: dict[str, Any], chosen: Chosen, faults: dict[str, Violation]) -> Config:
    """A key with a bad value is recorded and left at its default, so that the rules can still look at the rest."""
    # What is left out here stays unset in the Config, which is how the pre-flight knows what it may choose.
    given = {}
    for key, value in values.items():
        if in_schema(key) and (_is_given(key, chosen) or value != FIELDS[key].default):
            given[key] = value
    try:
        return Config.model_validate(nest(given))
    except ValidationError as error:
        details = error.errors()

    for detail in details:
        location = ".".join(map(str, detail["loc"]))
        key = next(key for key in lineage(location) if key in FIELDS)
        given = {other: value for other, value in given.items() if key not in lineage(other)}
        if key not in chosen and followed_key(key):
            continue  # A follower would only repeat its leader's fault.
        name = chosen[key][0].name if key in chosen else key
        if key == mix_rules.SOURCES:
            name = re.sub(r"(?<=\.weight)\..*", "", location)  # pydantic adds the member of a union that it tried.
        subject = verl_names.unsupported_value(key, detail["input"]) or f"{as_text(detail['input'])} is not valid."
        faults.setdefault(key, Violation(name, f"{subject} {detail['msg']}."))
    return Config.model_validate(nest(given))


def _unsupported_settings(config: Config, chosen: Chosen, values: dict[str, Any]) -> list[Violation]:
    """A violation for each of verl's keys that asks for something that verl_lite does not do."""
    violations: list[Violation] = []
    for key, (setting, *_) in chosen.items():
        treatment = verl_names.treatment_of(key)
        if isinstance(treatment, Unsupported) and key in values:
            violations += verl_names.check_unsupported(setting.name, values[key], treatment, config, setting.from_file)
    return violations


def _with_rows_of_verifiers(config: Config, chosen: Chosen) -> Config:
    """A `verifiers` environment brings its own data sets, unless the user names others."""
    if config.data.sources or not config.actor_rollout_ref.rollout.multi_turn.agent.verifiers:
        return config
    splits = {"data.train_files": "train", "data.val_files": "eval"}
    return config.with_values({key: [VERIFIERS_PREFIX + split] for key, split in splits.items() if key not in chosen})


def _with_default_correction(config: Config, chosen: Chosen) -> Config:
    """Stale samples get decoupled PPO, unless the user has said how to weight them."""
    key = f"{CORRECTION}.rollout_is"
    # A synchronous run's saved config lists the key as null, which says nothing about a mode that an override adds.
    mode_is_overridden = MODE in chosen and not chosen[MODE][0].from_file
    is_chosen = key in chosen and not (chosen[key][0].from_file and mode_is_overridden)
    settings = config.algorithm.rollout_correction
    if is_chosen or settings.rollout_is or settings.bypass_mode or not plan_rollout(config).can_be_stale:
        return config
    return config.with_values({key: "token"})


def _is_given(key: str, chosen: Chosen) -> bool:
    """Whether the user has set the key, or the key that it follows."""
    if key in chosen:
        return True
    leader = followed_key(key)
    return _is_given(leader, chosen) if leader else False


def _keys_named_in(violation: Violation) -> Iterator[str]:
    for key in re.findall(r"\w+(?:\.\w+)+", f"{violation.key} {violation.reason}"):
        yield key
        leader = followed_key(key) if key in FIELDS else None
        if leader:
            yield leader


def _notices(config: Config, chosen: Chosen) -> Iterator[str]:
    names_by_reason: dict[str, list[str]] = {}
    for key, (setting, *_) in chosen.items():
        treatment = verl_names.treatment_of(key)
        if isinstance(treatment, str):  # The text says why the key is ignored.
            names_by_reason.setdefault(treatment, []).append(setting.name)
    if names_by_reason:
        groups = (f"\n- {', '.join(names)}\n  ({why})" for why, names in names_by_reason.items())
        yield "These keys have no effect on results here:" + "".join(groups)

    kl_key = "algorithm.kl_ctrl.kl_coef"
    kl_coef = config.algorithm.kl_ctrl.kl_coef
    # A saved config lists every key, so a file's default value says nothing about intent.
    is_wanted = kl_key in chosen and not (chosen[kl_key][0].from_file and kl_coef == FIELDS[kl_key].default)
    if is_wanted and kl_coef > 0 and not config.uses_reference:
        yield (
            f"{kl_key} is set, but no KL term is on. Up to verl 0.3 it applied by default; "
            "for that, add algorithm.use_kl_in_reward=true."
        )

    keys = secrets.literal_secret_keys(config)
    if keys:
        variable = keys[0].rpartition(".")[2].upper()
        yield (
            f"A secret is written out in {', '.join(keys)}. The run's config.yaml keeps it, for its owner alone to "
            f"read. To keep it out of every file, export it and write '{keys[0]}=${{oc.env:{variable}}}'."
        )
    if config.trainer.resume_from_path and config.trainer.resume_mode != "resume_path":
        yield "trainer.resume_from_path is not used unless trainer.resume_mode=resume_path."
