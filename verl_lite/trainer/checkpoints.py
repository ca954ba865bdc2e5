"""Saving, finding and pruning checkpoints. A folder named global_step_N is always complete."""

import hashlib
import json
from pathlib import Path
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.config.secrets import shareable
from verl_lite.controller import RayWorkerGroup
from verl_lite.engine.export import DESCRIPTION
from verl_lite.engine.state import shard_sizes
from verl_lite.errors import CheckpointError
from verl_lite.preflight import Inputs, Preflight
from verl_lite.run import drafts, names
from verl_lite.run.files import checkpoints_in, flush_to_disk, json_safe
from verl_lite.run.manifest import Manifest, amend, newest_whole
from verl_lite.run.run_folder import RunFolder
from verl_lite.trainer.state import TrainState


class Checkpoints:
    def __init__(self, preflight: Preflight, folder: RunFolder) -> None:
        config, inputs = preflight.config, preflight.inputs
        self._config, self._inputs, self._chosen, self._folder = config, inputs, preflight.chosen, folder
        self._roles = ["actor", "critic"] if config.uses_critic else ["actor"]
        self._identity = _identity(config, inputs)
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

    def load(self, workers: RayWorkerGroup, path: Path) -> None:
        for role in self._roles:
            workers[role].load(path / role)

    def save(self, workers: RayWorkerGroup, state: TrainState, metrics: dict[str, float]) -> None:
        """A step that is already saved gets only the new state and metrics."""
        final = self._folder.root / f"global_step_{state.step}"
        if self.has_saved(state.step):
            amend(final, state.to_dict(), json_safe(metrics))
        else:
            self._write(workers, final, state, metrics)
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

    def _write(self, workers: RayWorkerGroup, final: Path, state: TrainState, metrics: dict[str, float]) -> None:
        run, ledger = self._folder.root, self._folder.ledger
        self.discard_unfinished()
        draft = drafts.new_draft_name(run)
        saved = state.to_dict() | {"chosen": self._chosen, "run": ledger.run, "config": shareable(self._config)}
        with drafts.full_disk_explained(run, self._estimated_bytes()):
            draft.mkdir()
            checksums: dict[Path, str] = {}
            for role in self._roles:
                for of_one_rank in workers[role].save(draft / role):
                    checksums |= of_one_rank
                drafts.check_shards(shard_sizes(draft / role), checksums)
            self._inputs.tokenizer.save_pretrained(draft / "actor" / DESCRIPTION)
            checksums |= workers["actor"].save_description(draft / "actor")
            base_model = self._config.actor_rollout_ref.model.path
            Manifest(saved, self._identity, base_model, json_safe(metrics)).write(draft, checksums)
            ledger.add_checkpoint(draft, final)
        flush_to_disk(run)

    def discard_unfinished(self) -> None:
        drafts.discard_drafts(self._folder.root)

    def _estimated_bytes(self) -> int:
        """Each trained weight and its two moments, in fp32. An export holds the weights once more."""
        actor, critic = self._inputs.actor.trained_parameters, self._inputs.critic
        exports = "hf_model" in self._config.actor_rollout_ref.actor.checkpoint.save_contents
        return 4 * ((3 + exports) * actor + 3 * (critic.parameters if critic else 0))

    def _check_identity(self, path: Path, manifest: Manifest) -> None:
        absent = {"fingerprint": "", "shown": "none"}
        differences = [
            f"- {name}: it has {saved['shown']}; this run has {ours['shown']}"
            for name, ours in self._identity.items()
            if (saved := manifest.identity.get(name, absent))["fingerprint"] != ours["fingerprint"]
        ]
        if differences:
            raise CheckpointError(
                "\n".join([f"The checkpoint {path} belongs to another run:", *differences])
                + "\nChoose another trainer.default_local_dir, or set trainer.resume_mode=disable. "
                "To go on from its weights, run `verl-lite export` and train the exported model."
            )


def _identity(config: Config, inputs: Inputs) -> dict[str, dict[str, str]]:
    def entry(fingerprint: Any, shown: str) -> dict[str, str]:
        digest = hashlib.sha256(json.dumps(fingerprint).encode()).hexdigest()
        return {"fingerprint": digest, "shown": f"{shown} [{digest[:8]}]"}

    model, shapes = config.actor_rollout_ref.model, sorted(inputs.actor.trained_shapes.values())
    trained = f"a LoRA adapter of {len(shapes)} tensors" if model.uses_lora else f"all {len(shapes)} tensors"
    identity = {
        "model": entry(inputs.actor.fingerprint, model.path),
        "trained weights": entry([shapes, model.lora_rank and float(model.lora_alpha)], trained),
        "dataset": entry(inputs.train.fingerprint, f"{len(inputs.train)} prompts from {config.data.train_files}"),
    }
    if inputs.critic:
        identity["critic"] = entry(inputs.critic.fingerprint, config.critic.model.path)
    return identity
