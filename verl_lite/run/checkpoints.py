"""Saving, finding and pruning checkpoints. A folder named global_step_N is always complete."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.config.secrets import shareable
from verl_lite.controller.dispatch import gathered
from verl_lite.data.files import SEPARATORS, find_files
from verl_lite.data_hooks.sources import local_patterns
from verl_lite.engine.export import DESCRIPTION
from verl_lite.engine.state import shard_sizes
from verl_lite.errors import CheckpointError
from verl_lite.run import drafts, names
from verl_lite.run.files import checkpoints_in, flush_to_disk, json_safe
from verl_lite.run.manifest import Manifest, amend, newest_whole
from verl_lite.run.run_folder import RunFolder
from verl_lite.run.state import TrainState
from verl_lite.workers.group import Models

log = logging.getLogger("verl_lite")


@dataclass(frozen=True)
class Contents:
    """What each checkpoint holds besides the weights and the driver's state, and roughly how large it is."""

    identity: dict[str, dict[str, str]]
    tokenizer: Any
    chosen: dict[str, Any]
    estimated_bytes: int


class Checkpoints:
    def __init__(self, config: Config, contents: Contents, folder: RunFolder) -> None:
        self._config, self._contents, self._folder = config, contents, folder
        self.last_saved: Path | None = None

    def find(self) -> tuple[Path, Manifest] | None:
        """Where to continue from. Once this run has saved, its own checkpoints count, whatever `resume_mode` says."""
        trainer = self._config.trainer
        if trainer.resume_mode == "auto" or self.last_saved:
            found = newest_whole(self._folder.root)
        elif trainer.resume_mode == "resume_path":
            path = Path(trainer.resume_from_path or "")
            if not path.is_dir():
                raise CheckpointError(f"trainer.resume_from_path={path} is not a folder.")
            found = path, Manifest.read(path)
        else:
            found = None
        if found:
            self._check_identity(*found)
        return found

    def load(self, models: Models, path: Path) -> None:
        for name, role in models.trained.items():
            role.load(path / name)

    def save(self, models: Models, state: TrainState, metrics: dict[str, float]) -> None:
        """A step that is already saved gets only the new state and metrics."""
        final = self._folder.root / f"global_step_{state.step}"
        if self.has_saved(state.step):
            amend(final, state.to_dict(), json_safe(metrics))
        else:
            self._write(models, final, state, metrics)
            self._folder.note("checkpoint", f"Saved {final.name}")
        self.last_saved = final
        self.write_pointers(state)
        if keep := self._config.trainer.max_actor_ckpt_to_keep:
            own = [item for item in checkpoints_in(self._folder.root).items() if self._folder.ledger.owns(item[1])]
            for step, path in own[keep:]:
                if step not in (state.best_step, *state.earlier_best_steps):
                    self._folder.ledger.delete_checkpoint(path)

    def has_saved(self, step: int) -> bool:
        path = self._folder.root / f"global_step_{step}"
        return not path.is_symlink() and self._folder.ledger.owns(path)

    def write_pointers(self, state: TrainState) -> None:
        present = checkpoints_in(self._folder.root)
        self._folder.write(names.LATEST, str(max(present)) if present else None)
        self._folder.write(names.BEST, None if state.best_step is None else str(state.best_step))

    def _write(self, models: Models, final: Path, state: TrainState, metrics: dict[str, float]) -> None:
        run, ledger = self._folder.root, self._folder.ledger
        self.discard_unfinished()
        draft = drafts.new_draft_name(run)
        saved = state.to_dict() | {
            "chosen": self._contents.chosen,
            "run": ledger.run,
            "config": shareable(self._config),
        }
        with drafts.full_disk_explained(run, self._contents.estimated_bytes):
            draft.mkdir()
            checksums: dict[Path, str] = {}
            for name, role in models.trained.items():
                for of_one_rank in gathered(role.save(draft / name)):
                    checksums |= of_one_rank
                drafts.check_shards(shard_sizes(draft / name), checksums)
            self._contents.tokenizer.save_pretrained(draft / "actor" / DESCRIPTION)
            checksums |= models.actor.save_description(draft / "actor")
            base_model = self._config.actor_rollout_ref.model.path
            Manifest(saved, self._contents.identity, base_model, json_safe(metrics)).write(draft, checksums)
            ledger.add_checkpoint(draft, final)
        flush_to_disk(run)

    def discard_unfinished(self) -> None:
        drafts.discard_drafts(self._folder.root)

    def _is_read_anew(self, saved: dict[str, str], ours: dict[str, str]) -> bool:
        """The first release changed line ends in a table's cells, and lost the columns in partitions' names."""
        patterns = set(self._config.data.train_files) & set(local_patterns(self._config.data))
        files = [file for pattern in patterns for file in find_files(pattern)]
        may_differ = any(file.suffix.lower() in SEPARATORS or "=" in file.parent.name for file in files)
        if is_same := may_differ and saved["shown"].rpartition(" [")[0] == ours["shown"].rpartition(" [")[0]:
            log.warning(
                "The training files have the checkpoint's names and number of rows, but not its content. The first "
                "release misread some tables and partitioned files, so the run goes on with them as they read now."
            )
        return is_same

    def _check_identity(self, path: Path, manifest: Manifest) -> None:
        absent = {"fingerprint": "", "shown": "none"}
        differences = [
            f"- {name}: it has {saved['shown']}; this run has {ours['shown']}"
            for name, ours in self._contents.identity.items()
            if (saved := manifest.identity.get(name, absent))["fingerprint"] != ours["fingerprint"]
            and not (name == "dataset" and "run" not in manifest.state and self._is_read_anew(saved, ours))
        ]
        if differences:
            raise CheckpointError(
                "\n".join([f"The checkpoint {path} belongs to another run:", *differences])
                + "\nChoose another trainer.default_local_dir, or set trainer.resume_mode=disable. "
                "To go on from its weights, run `verl-lite export` and train the exported model."
            )
