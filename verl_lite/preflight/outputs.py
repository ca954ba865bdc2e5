"""Checks that what a run will write has a place, and takes none that is in use."""

import os
import re
import tempfile
from difflib import get_close_matches
from pathlib import Path

from verl_lite.config.schema import Config
from verl_lite.data.files import find_files
from verl_lite.data.sources import local_patterns
from verl_lite.errors import ClusterError, ConfigError
from verl_lite.run.files import dumps_in
from verl_lite.run.ledger import Ledger
from verl_lite.run.names import DUMP_KEYS
from verl_lite.tracking.statistics import pass_sizes


def check_folders(config: Config) -> None:
    for name in ("default_local_dir", *DUMP_KEYS):
        folder = getattr(config.trainer, name)
        if folder:
            existing = next(place for place in (Path(folder), *Path(folder).parents) if os.path.exists(place))
            try:
                with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
                    probe.write(b"x")
            except OSError as error:
                raise ClusterError(
                    f"trainer.{name}={folder} cannot be written: {existing}: {error.strerror}."
                ) from None


def check_dump_folders(config: Config) -> None:
    trainer = config.trainer
    validates = config.has_val_rows and (trainer.val_only or trainer.val_before_train or trainer.test_freq > 0)
    used = dict(zip(DUMP_KEYS, (not trainer.val_only, validates), strict=True))
    folders = {}
    for key in DUMP_KEYS:
        named = getattr(trainer, key)
        if used[key] and named:
            folders[key] = Path(named)
    if len({folder.resolve() for folder in folders.values()}) < len(folders) and trainer.test_freq > 0:
        raise ConfigError(
            f"trainer.rollout_data_dir and trainer.validation_data_dir are one folder, {trainer.rollout_data_dir}, "
            "and both would write <step>.jsonl there. Give each its own."
        )
    ledger = Ledger(Path(trainer.default_local_dir))
    patterns = [pattern for one in config.by_source().values() for pattern in local_patterns(one.data)]
    inputs = {path.resolve() for pattern in patterns for path in find_files(pattern)}
    for key, folder in folders.items():
        for path in reversed(dumps_in(folder).values()):
            if path.resolve() in inputs or not ledger.writer_of(path):
                whose = "this run reads as data" if path.resolve() in inputs else "no run in this run folder wrote"
                raise ConfigError(
                    f"trainer.{key}={folder} holds {path.name}, which {whose}, and each step's responses would go to "
                    "a file of such a name. Choose another folder."
                )


def check_best_metric(config: Config, sources: set[str]) -> None:
    """Only the reward function knows which values it returns, so that part of the name waits for a validation."""
    wanted = config.trainer.best_checkpoint_metric
    n = config.actor_rollout_ref.rollout.val_kwargs.n
    if not wanted or config.sft.enable:
        return
    endings = [f"mean@{n}"]
    if n > 1:
        endings.append(f"best@{n}")
    forms = [
        rf"(val-core/{source}/(acc|reward)|val-aux/{source}/(?!acc/).+)/({'|'.join(endings)})"
        for source in map(re.escape, sources)
    ]
    others = "|".join([f"maj@{n}", *(f"pass@{k}" for k in pass_sizes(n))])
    forms += [rf"val-aux/{source}/(acc|reward)/({others})" for source in map(re.escape, sources)]
    if not any(re.fullmatch(form, wanted) for form in forms):
        usual = [f"val-core/{one}/{name}/{end}" for one in sources for name in ("acc", "reward") for end in endings]
        raise ConfigError(
            f"trainer.best_checkpoint_metric={wanted} will not be logged. The names are val-core/SOURCE/acc/ENDING "
            f"(or reward, where there is no acc) and val-aux/SOURCE/KEY/ENDING, with a source among "
            f"{', '.join(sorted(sources)[:10])} and the ending {' or '.join(endings)}.\n"
            f"    trainer.best_checkpoint_metric='{get_close_matches(wanted, usual, n=1, cutoff=0)[0]}'"
        )
