"""Saving, finding and pruning checkpoints. A folder named global_step_N is always complete."""

import hashlib
import json
from pathlib import Path
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.engine.export import DESCRIPTION
from verl_lite.engine.state import shard_sizes
from verl_lite.errors import CheckpointError
from verl_lite.preflight import Inputs, Preflight
from verl_lite.run import drafts
from verl_lite.run.manifest import Manifest, flush_to_disk, newest_whole
from verl_lite.run.run_folder import LATEST, RunFolder, checkpoints_in, json_safe, write_whole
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
            found = newest_whole(self._folder.path)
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
        run, final = self._folder.path, self._folder.path / f"global_step_{state.step}"
        self.discard_unfinished()
        draft, saved = drafts.new_draft_name(run), state.to_dict() | {"chosen": self._chosen}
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
        draft.rename(final)
        flush_to_disk(run)
        self.last_saved = final
        write_whole(run / LATEST, str(state.step))
        if state.best_step is not None:
            write_whole(run / "best_checkpointed_iteration.txt", str(state.best_step))
        self._folder.note("checkpoint", f"Saved {final.name}")
        self._prune(state.best_step)

    def discard_unfinished(self) -> None:
        drafts.discard_drafts(self._folder.path)

    def _estimated_bytes(self) -> int:
        """Each trained weight and its two moments, in fp32. An export holds the weights once more."""
        actor, critic = self._inputs.actor.trained_parameters, self._inputs.critic
        exports = "hf_model" in self._config.actor_rollout_ref.actor.checkpoint.save_contents
        return 4 * ((3 + exports) * actor + 3 * (critic.parameters if critic else 0))

    def _prune(self, best_step: int | None) -> None:
        if keep := self._config.trainer.max_actor_ckpt_to_keep:
            for step, path in list(checkpoints_in(self._folder.path).items())[keep:]:
                if step != best_step:
                    # A kill must not leave half of it under its name.
                    path.rename(drafts.new_draft_name(self._folder.path))
                    self.discard_unfinished()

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
