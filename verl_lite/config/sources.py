"""Reads a config file and the overrides into flat settings, as the user wrote them."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from verl_lite.config.keys import flatten
from verl_lite.config.secrets import masked_line, secrets_in
from verl_lite.config.violations import Violation
from verl_lite.errors import ConfigError
from verl_lite.resources import shipped_folder

BOUNDS = re.compile(r"\S*rollout_[ir]s_threshold=([\d.]+_[\d.]+)")
UNREADABLE = (HydraException, ValueError, RecursionError)


@dataclass(frozen=True)
class Setting:
    name: str
    value: Any
    from_file: bool = False
    resets: bool = False


def read_settings(overrides: Sequence[str], file: Path) -> tuple[list[Setting], list[Violation]]:
    """The file's settings, then the overrides', and the overrides that could not be read."""
    group_choices = [override for override in overrides if _chooses_group(override, file.parent)]
    tree = _read_file(file, group_choices)
    settings = [Setting(name, value, from_file=True) for name, value in flatten("", tree) if name]
    violations = []
    for override in overrides:
        if override in group_choices:
            continue
        try:
            settings += _parse(override)
        except UNREADABLE as error:
            advice = "Write key=value, and quote a value with special characters: key=\"'a=b, c'\"."
            shown = masked_line(override)
            cause = f" ({first_line(error)})" if shown == override else ""  # The parser quotes what it read.
            violations.append(Violation(shown or "''", f"cannot be read{cause}. {advice}"))
    return settings, violations


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def holds_secret(word: str) -> bool:
    """Whether a word of the command line has a literal secret in it."""
    try:
        return any(secret for setting in _parse(word) for secret in secrets_in(setting.value, setting.name))
    except UNREADABLE:
        return masked_line(word) != word


def _parse(text: str) -> list[Setting]:
    override = OverridesParser.create().parse_override(text)
    if override.is_sweep_override():
        raise ValueError("sweeps need the flag --multirun; a list is written [a,b]")
    name = override.key_or_group + (f"@{override.package}" if override.package else "")
    if override.is_delete():
        return [Setting(name, None, resets=True)]
    bounds = BOUNDS.fullmatch(text)
    if bounds:  # Hydra would read the bounds 0.5_2 as the number 0.52.
        return [Setting(name, bounds[1])]
    return [Setting(key, value) for key, value in flatten(name, override.value())]


def find_file(config_name: str, config_path: str | Path | None) -> Path:
    name = Path(config_name).expanduser()
    names = [str(name)] if name.suffix in (".yaml", ".yml") else [f"{name}.yaml", f"{name}.yml"]
    shipped = shipped_folder("configs")
    folders = [shipped, Path.cwd()] if config_path is None else [Path(config_path).expanduser().absolute(), shipped]
    try:
        if not folders[0].is_dir():
            raise ConfigError(f"The config path {folders[0]} is not a folder. Name the file with --config-name.")
        for file in (folder / name for folder in folders for name in names):
            if file.is_file():
                return file
    except OSError as error:
        raise ConfigError(f"Cannot look for the config {config_name!r}: {error}") from None
    presets = ", ".join(sorted(file.stem for file in shipped.glob("*.yaml")))
    if "megatron" in config_name:
        raise ConfigError(f"Megatron is not supported, so there is no {config_name}. The presets are: {presets}.")
    raise ConfigError(f"There is no {names[0]} in {folders[0]} or {folders[1]}. The presets are: {presets}.")


def _chooses_group(override: str, folder: Path) -> bool:
    """Whether it is `group=option` for a folder of options beside the config file."""
    group, _, option = override.lstrip("+").partition("=")
    is_plain = group.replace("/", "_").isidentifier() and 0 < len(override) < 200 and option.isprintable()
    return is_plain and (folder / group / f"{option}.yaml").is_file()


def _read_file(file: Path, group_choices: list[str]) -> Any:
    try:
        content = OmegaConf.load(file)
        if not isinstance(content, DictConfig):
            raise ValueError("it must hold keys, not a list")
        if "defaults" in content or group_choices:  # Composing takes longer than all the rest of loading.
            content = _compose(file, content, group_choices)
        return OmegaConf.to_container(content, resolve=False)
    except Exception as error:  # Hydra, OmegaConf and PyYAML share no base class, and also raise built-in errors.
        detail = str(error).partition("Config search path")[0].strip() or type(error).__name__
        raise ConfigError(f"Cannot read {file}: {detail}") from None


def _compose(file: Path, content: DictConfig, group_choices: list[str]) -> DictConfig:
    # verl's files point the search path at verl's presets. Ours come first, and only existing folders are kept.
    listed = [Path(entry.removeprefix("file://")) for entry in OmegaConf.select(content, "hydra.searchpath") or []]
    folders = [shipped_folder("configs"), *(folder.absolute() for folder in listed if folder.is_dir())]
    search_path = ",".join("'file://{}'".format(str(folder).replace("'", r"\'")) for folder in folders)
    with warnings.catch_warnings(), initialize_config_dir(str(file.parent), version_base="1.3"):
        warnings.simplefilter("ignore")  # A defaults list without `_self_` has it last, as one would expect.
        return compose(file.name, [f"hydra.searchpath=[{search_path}]", *group_choices])
