"""From what the user named to a config for each model, in which nothing of training is left."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from verl_lite.config.loading import as_yaml, load_config
from verl_lite.config.plan import REF, REWARD_MODEL, ROLLOUT
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.config.verl_keys import MODEL
from verl_lite.errors import CheckpointError, ConfigError
from verl_lite.run import names
from verl_lite.run.files import checkpoints_in
from verl_lite.run.manifest import Manifest, newest_whole
from verl_lite.utils.redaction import MASK

log = logging.getLogger("verl_lite")
# The layout changes no result, so this machine's takes the place of the run's.
RESET = (
    *(f"trainer.{name}" for name in ("nnodes", "n_gpus_per_node", "v1", "best_checkpoint_metric", "resume_mode")),
    *(f"trainer.{name}" for name in ("resume_from_path", "rollout_data_dir", "validation_data_dir", "logger")),
    *(f"{ROLLOUT}.{name}" for name in ("nnodes", "n_gpus_per_node", "log_prob_micro_batch_size")),
    *(
        f"{ROLLOUT}.log_prob_max_token_len_per_gpu",
        f"{REWARD_MODEL}.micro_batch_size",
        f"{REWARD_MODEL}.fsdp.fsdp_size",
        f"{REWARD_MODEL}.expert_parallel_size",
    ),
    *(ACTOR, REF, "critic", "algorithm", "distillation", "sft", "global_profiler"),
    *("data.sampler", "data.gen_batch_size"),
)
OF_ANOTHER_MODEL = {"lora_rank": 0, "lora_adapter_path": None, "tokenizer_path": None}
NO_TRAINING = ("trainer.val_only=true", "data.train_files=[]")
# A checkpoint that brings only its model need not have had validation rows.
ANY_PROMPTS = ("~data.sources", "data.val_files=unread")


@dataclass(frozen=True)
class Target:
    """A checkpoint, or else the model at `path`."""

    path: str
    manifest: Manifest | None = None


def find_targets(given: Sequence[str], all_checkpoints: bool) -> list[Target]:
    targets = []
    for name in given:
        path = Path(name).expanduser().absolute()
        path = path.parent if path.name == "actor" and (path.parent / "manifest.json").exists() else path
        if (path / "actor").is_dir():
            targets.append(Target(str(path), Manifest.read(path)))
        elif all_checkpoints and (saved := checkpoints_in(path)):
            targets += [Target(str(saved[step]), Manifest.read(saved[step])) for step in sorted(saved)]
        elif newest := newest_whole(path):
            targets.append(Target(str(newest[0]), newest[1]))
        elif (path / names.CONFIG).exists() and not (path / "config.json").exists():
            raise CheckpointError(f"There is no checkpoint in {path}. A run saves one at its last step.")
        else:
            targets.append(Target(str(path) if path.exists() else name))
    return list({target.path: target for target in targets}.values())


def short_names(targets: list[Target]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    paths, depth = [Path(os.path.abspath(target.path)) for target in targets], 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["--".join(path.parts[-depth:]).lstrip("/-") for path in paths]


def configs_for(
    targets: list[Target], overrides: Sequence[str], preset: tuple[str, str | None] | None, n: int | None
) -> list[Config]:
    """Prompts, reward and sampling come from the `preset`, or else from the first checkpoint. Each brings its model."""
    own: dict[str, Config] = {}
    for target in targets:
        if target.manifest:
            settings = [*overrides, *ANY_PROMPTS] if preset or own else overrides
            own[target.path] = _load_saved(target, settings, preset)
    if preset or not own:
        shared = load_config([*(f"~{key}" for key in RESET), *overrides, *NO_TRAINING], *preset or ())
    else:
        shared = next(iter(own.values()))
    shared, configs = _with_samples(shared, n, overrides), []
    for target in targets:
        if target.manifest:
            model = own[target.path].actor_rollout_ref.model.model_dump()
        else:
            model = shared.actor_rollout_ref.model.model_dump() | {"path": target.path}
            model |= {key: off for key, off in OF_ANOTHER_MODEL.items() if f"{MODEL}.{key}=" not in " ".join(overrides)}
            if (adapter := Path(target.path, "adapter_config.json")).is_file() and not Path(
                target.path, "config.json"
            ).exists():
                model |= {
                    "path": json.loads(adapter.read_text())["base_model_name_or_path"],
                    "lora_adapter_path": target.path,
                }
        configs.append(shared.with_values({MODEL: model} | _tower_settings(target)))
    return configs


def _tower_settings(target: Target) -> dict[str, bool]:
    """A checkpoint holds its vision tower only if it has trained that."""
    saved = target.manifest.state.get("config", {}) if target.manifest else {}
    if saved.get("data", {}).get("use_images") and not saved["actor_rollout_ref"]["actor"]["freeze_vision_tower"]:
        return {"data.use_images": True, f"{ACTOR}.freeze_vision_tower": False}
    return {f"{ACTOR}.freeze_vision_tower": bool(target.manifest)}


def _load_saved(target: Target, overrides: Sequence[str], preset: tuple[str, str | None] | None) -> Config:
    """The config as it was at the checkpoint's step. Only the run's config.yaml has its secrets."""
    assert target.manifest is not None
    saved, file = target.manifest.state.get("config"), Path(target.path).parent / names.CONFIG
    settings = [*(f"~{key}" for key in RESET), *overrides, *NO_TRAINING]
    if file.is_file() and (not saved or MASK in json.dumps(saved)):
        return load_config(settings, str(file))
    if preset and not saved:
        return load_config([f"{MODEL}.path='{target.manifest.base_model}'", *settings], *preset)
    if not saved:
        raise ConfigError(f"{target.path} holds no config, and {file} is missing. Give one in --config-name.")
    with TemporaryDirectory() as folder:
        Path(folder, names.CONFIG).write_text(as_yaml(saved), encoding="utf-8")
        return load_config(settings, names.CONFIG, folder)


def _with_samples(config: Config, n: int | None, overrides: Sequence[str]) -> Config:
    rollout, key = config.actor_rollout_ref.rollout, f"{ROLLOUT}.val_kwargs"
    if n is None:
        return config
    values: dict[str, Any] = {f"{key}.n": n}
    if n > 1 and rollout.val_kwargs.greedy:
        wanted = {"do_sample": True, "temperature": rollout.val_kwargs.temperature or rollout.temperature or 1.0}
        given = " ".join(override for override in overrides if "val_kwargs" in override)
        values |= {f"{key}.{name}": value for name, value in wanted.items() if name not in given}
    chosen = config.with_values(values)
    if rollout.val_kwargs.greedy and not (sampling := chosen.actor_rollout_ref.rollout.val_kwargs).greedy:
        log.info(
            f"Greedy answers would all be equal, so these are sampled, with {key}.temperature={sampling.temperature}."
        )
    return chosen
