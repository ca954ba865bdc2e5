"""Saving, finding and pruning checkpoints. A folder named global_step_N is always complete."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_lite.config.changed_defaults import present_defaults
from verl_lite.config.schema import Config
from verl_lite.config.secrets import shareable
from verl_lite.controller.dispatch import gathered
from verl_lite.data.prompts import PromptSet
from verl_lite.errors import CheckpointError
from verl_lite.models.export import DESCRIPTION
from verl_lite.models.sharded_state import shard_sizes
from verl_lite.run import drafts, names
from verl_lite.run.contents import content_checksums
from verl_lite.run.files import checkpoints_in, flush_to_disk, json_safe
from verl_lite.run.manifest import Manifest, amend, newest_whole, own_version
from verl_lite.run.misread import was_misread
from verl_lite.run.resuming import is_only_a_result, reasons_to_start_again
from verl_lite.run.run_folder import RunFolder
from verl_lite.run.state import TrainState
from verl_lite.run.stored_settings import defaults_of_run
from verl_lite.workers.group import Models

log = logging.getLogger("verl_lite")


@dataclass(frozen=True)
class Contents:
    """What each checkpoint holds besides the weights and the driver's state, and roughly how large it is."""

    identity: dict[str, dict[str, str]]
    tokenizer: Any
    chosen: dict[str, Any]
    estimated_bytes: int
    train: PromptSet
    taught_stop_tokens: tuple[int, ...]


class Checkpoints:
    def __init__(self, config: Config, contents: Contents, folder: RunFolder) -> None:
        self._config = config
        self._contents = contents
        self._folder = folder
        self.last_saved: Path | None = None
        self._defaults = present_defaults()
        self._checksums = content_checksums(config)  # A file that is edited during the run is not what ran.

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
        if found is None:
            return None
        path, manifest = found
        if not self._is_to_be_resumed(path, manifest):
            return None
        self._defaults = defaults_of_run(manifest.state)
        return path, manifest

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
        self._prune(state)

    def has_saved(self, step: int) -> bool:
        path = self._folder.root / f"global_step_{step}"
        return not path.is_symlink() and self._folder.ledger.owns(path)

    def write_pointers(self, state: TrainState) -> None:
        present = checkpoints_in(self._folder.root)
        self._folder.write(names.LATEST, str(max(present)) if present else None)
        self._folder.write(names.BEST, None if state.best_step is None else str(state.best_step))

    def _prune(self, state: TrainState) -> None:
        """Delete this run's older checkpoints, but never one that was the best."""
        keep = self._config.trainer.max_actor_ckpt_to_keep
        if not keep:
            return
        ledger = self._folder.ledger
        own = [(step, path) for step, path in checkpoints_in(self._folder.root).items() if ledger.owns(path)]
        for step, path in own[keep:]:
            if step not in (state.best_step, *state.earlier_best_steps):
                ledger.delete_checkpoint(path)

    def _write(self, models: Models, final: Path, state: TrainState, metrics: dict[str, float]) -> None:
        run = self._folder.root
        ledger = self._folder.ledger
        self.discard_unfinished()
        draft = drafts.new_draft_name(run)
        saved = state.to_dict() | {
            "chosen": self._contents.chosen,
            "run": ledger.run,
            "version": own_version(),
            "config": shareable(self._config),
            "defaults": self._defaults,
            "contents": self._checksums,
        }
        with drafts.full_disk_explained(run, self._contents.estimated_bytes):
            draft.mkdir()
            checksums: dict[Path, str] = {}
            for name, role in models.trained.items():
                for of_one_rank in gathered(role.save(draft / name)):
                    checksums |= of_one_rank
                drafts.check_shards(shard_sizes(draft / name), checksums)
            self._contents.tokenizer.save_pretrained(draft / "actor" / DESCRIPTION)
            checksums |= models.actor.save_description(draft / "actor", self._contents.taught_stop_tokens)
            base_model = self._config.actor_rollout_ref.model.path
            Manifest(saved, self._contents.identity, base_model, json_safe(metrics)).write(draft, checksums)
            ledger.add_checkpoint(draft, final)
        flush_to_disk(run)

    def discard_unfinished(self) -> None:
        drafts.discard_drafts(self._folder.root)

    def _is_to_be_resumed(self, path: Path, manifest: Manifest) -> bool:
        """Raises where the checkpoint is another run's, unless it is only that run's result."""
        differences = self._differences(manifest)
        if not self.last_saved and is_only_a_result(self._config, manifest.state):
            reasons = reasons_to_start_again(self._config, manifest.state) or [f"the {name}" for name in differences]
            if reasons:
                log.warning(
                    f"{path} is the result of another experiment (changed: {', '.join(reasons)}). It is kept, and "
                    "this run starts from the beginning. To go on from it instead, set trainer.resume_mode=resume_path "
                    "and trainer.resume_from_path."
                )
            return not reasons
        if differences:
            raise CheckpointError(
                "\n".join([f"The checkpoint {path} belongs to another run:", *differences.values()])
                + "\nChoose another trainer.default_local_dir, or set trainer.resume_mode=disable. "
                "To go on from its weights, run `verl-lite export` and train the exported model."
            )
        return True

    def _differences(self, manifest: Manifest) -> dict[str, str]:
        differences = {}
        for name, ours in self._contents.identity.items():
            saved = manifest.identity.get(name, {"fingerprint": "", "shown": "none"})
            if saved["fingerprint"] == ours["fingerprint"]:
                continue
            has_same_label = saved["shown"].rpartition(" [")[0] == ours["shown"].rpartition(" [")[0]
            if name == "dataset" and has_same_label and was_misread(self._config, self._contents.train, manifest.state):
                log.warning(
                    "The training files have the checkpoint's names and number of rows, but not its content. The "
                    "release that wrote it misread such files, so the run goes on with them as they read now."
                )
            else:
                differences[name] = f"- {name}: it has {saved['shown']}; this run has {ours['shown']}"
        return differences
