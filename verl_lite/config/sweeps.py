"""Expands Hydra's sweep syntax into the overrides of each run."""

import hashlib
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from hydra import initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from verl_lite.config.secrets import masked_line
from verl_lite.config.sources import UNREADABLE, holds_secret
from verl_lite.errors import ConfigError
from verl_lite.utils.redaction import MASK, one_line, redact

MOST_RUNS = 1000
BOUNDS_KEY = re.compile(r"\S*rollout_[ir]s_threshold=")
BARE_BOUNDS = re.compile(r"(?<=[=,( ])[\d.]+_[\d.]+")


@dataclass(frozen=True)
class Combination:
    """`overrides` are all those of one run, and `swept` are the ones among them that a sweep chose."""

    overrides: tuple[str, ...]
    swept: tuple[str, ...]

    def shown_values(self) -> dict[str, str]:
        """Each swept key's value, fit to be shown. Loading the config first makes all its secrets known."""
        return {word.partition("=")[0].lstrip("+"): _shown_value(word) for word in self.swept}


def expand(overrides: Sequence[str], config_file: Path) -> list[Combination]:
    """Every combination once, with the last sweep varying fastest.

    >>> [one.overrides for one in expand(["trainer.seed=1,2", "trainer.nnodes=1"], file)]
    [('trainer.seed=1', 'trainer.nnodes=1'), ('trainer.seed=2', 'trainer.nnodes=1')]
    """
    # glob() lists a config group's options, for which the parser needs Hydra's loader.
    with initialize_config_dir(str(config_file.parent), version_base="1.3"):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        parsed = [_parse(parser, word) for word in overrides]
        last_place = {one.key_or_group: place for place, one in enumerate(parsed) if one}
        sweeps = {place: one for place, one in enumerate(parsed) if one and one.is_sweep_override()}
        replaced = {place for place, one in sweeps.items() if last_place[one.key_or_group] != place}
        sweeps = {place: one for place, one in sweeps.items() if place not in replaced}
        if math.prod(_count_values(one) for one in sweeps.values()) > MOST_RUNS:
            raise ConfigError(f"This sweep has more than {MOST_RUNS:,} runs. Split it into several.")
        # The other overrides stay as they were typed, because Hydra would spell some of them differently.
        (choices,) = BasicSweeper.split_arguments(list(sweeps.values()), max_batch_size=None)
    combinations = []
    for swept in dict.fromkeys(map(tuple, choices)):
        words = dict(enumerate(overrides)) | dict(zip(sweeps, swept, strict=True))
        combinations.append(Combination(tuple(word for at, word in words.items() if at not in replaced), swept))
    return combinations


def _parse(parser: OverridesParser, word: str) -> Override | None:
    if BOUNDS_KEY.match(word):  # Hydra would read the bounds 0.5_2 as the number 0.52.
        word = BARE_BOUNDS.sub(r"'\g<0>'", word)
    with suppress(*UNREADABLE):  # Loading the config says what is wrong with it.
        return parser.parse_overrides([word])[0]
    return None


def _count_values(sweep: Override) -> int:
    shown = one_line(masked_line(sweep.input_line or ""))
    if not sweep.is_discrete_sweep():
        raise ConfigError(f"{shown} has no list of values. Write a,b or choice(a,b) or range(start,stop,step).")
    try:
        count = len(list(islice(sweep.sweep_string_iterator(), MOST_RUNS + 1)))
    except UNREADABLE as error:
        raise ConfigError(f"{shown} cannot be expanded: {error}") from None
    if not count:
        raise ConfigError(f"{shown} gives no values, so the sweep has no runs.")
    return count


def _shown_value(word: str) -> str:
    value = word.partition("=")[2]
    if holds_secret(word) or redact(value) != value:
        # The tag tells two secrets apart. It is short and slow to compute, so it does not give either away.
        tag = hashlib.pbkdf2_hmac("sha256", value.encode(errors="replace"), b"verl_lite sweep", 100_000).hex()[:6]
        return f"{MASK}{tag}"
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return one_line(value.lower() if value in ("True", "False") else value[1:-1] if is_quoted else value)
