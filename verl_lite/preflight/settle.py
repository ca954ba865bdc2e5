"""Replaces what a config leaves open with what this machine means by it."""

import logging
import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from verl_lite.config.keys import is_set, value_of
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.plan import ROLLOUT
from verl_lite.config.roles import STANDALONE_SHARE
from verl_lite.config.schema import Config
from verl_lite.controller import cluster
from verl_lite.errors import ClusterError, ConfigError
from verl_lite.reward.function import FROM_PYTHON, Function, names_of
from verl_lite.run.export import model_in
from verl_lite.run.files import checkpoints_in
from verl_lite.run.manifest import likely_checkpoint, unchecked_state
from verl_lite.run.resuming import is_only_a_result

log = logging.getLogger("verl_lite")
TESTED_VLLM = "0.32.0"
PATHS = (
    "data.train_files",
    "data.val_files",
    "reward.custom_reward_function.path",
    *(f"{MULTI_TURN}.{name}" for name in ("function_tool_path", "tool_config_path", "mcp_config_path")),
    *(f"{MULTI_TURN}.{name}.path" for name in ("environment", "agent")),
    *("data.map_function.path", "data.custom_cls.path", "data.sampler.class_path", "global_profiler.save_path"),
    "trainer.default_local_dir",
    "trainer.resume_from_path",
    "trainer.rollout_data_dir",
    "trainer.validation_data_dir",
)
# The same keys within a source of a mix, and its generator.
SOURCE_PATHS = (
    *("train_files", "val_files", "generator.path", "map_function.path"),
    *(key.removeprefix(f"{ROLLOUT}.") for key in PATHS if key.startswith(("reward.", MULTI_TURN))),
)
FOLDERS_OR_HUB_NAMES = (
    "actor_rollout_ref.model.path",
    "actor_rollout_ref.model.tokenizer_path",
    "actor_rollout_ref.model.lora_adapter_path",
    "actor_rollout_ref.ref.model.path",
    "critic.model.path",
    "reward.reward_model.model_path",
)


def settle_paths(config: Config) -> Config:
    """Workers, and a later launch of config.yaml, may have another working directory."""
    values: dict[str, Any] = {}
    paths = {key: value_of(config, key) for key in PATHS}
    if config.data.sources:  # A mix reads neither, and knows them as unset by their defaults.
        del paths["data.train_files"], paths["data.val_files"]
    for name, source in config.data.sources.items():
        paths |= {f"data.sources.{name}.{key}": attrgetter(key)(source) for key in SOURCE_PATHS}
    for key, value in paths.items():
        if value:
            values[key] = list(map(_absolute, value)) if isinstance(value, list) else _absolute(value)
    named = {key: value_of(config, key) for key in FOLDERS_OR_HUB_NAMES}
    named |= {
        f"distillation.teacher_models.{name}.model_path": one.model_path
        for name, one in config.distillation.teachers.items()
    }
    for key, value in named.items():
        if value and (value.startswith(("~", ".")) or os.path.isdir(value)):
            values[key] = model_in(_absolute(value), key)
            _refuse_model_in_own_checkpoint(key, values[key], config)
    return config.with_values(values)


def _refuse_model_in_own_checkpoint(key: str, path: str, config: Config) -> None:
    """A run sets aside and prunes the checkpoints in its folder, and reads its models again when it saves."""
    folder = Path(_absolute(config.trainer.default_local_dir)).resolve()
    is_inside = any(Path(path).resolve().is_relative_to(one.resolve()) for one in checkpoints_in(folder).values())
    if is_inside and not config.trainer.val_only and not _keeps_its_checkpoints(config):
        raise ConfigError(
            f"{key} is {path}, inside a checkpoint that this run would set aside or delete. "
            f"Copy the model out of it, or give this run a trainer.default_local_dir other than {folder}."
        )


def _keeps_its_checkpoints(config: Config) -> bool:
    """As when a run goes on from its newest checkpoint, with an earlier one as its reference."""
    checkpoint = likely_checkpoint(config.trainer)
    if checkpoint is None or config.trainer.resume_mode != "auto" or config.trainer.max_actor_ckpt_to_keep:
        return False
    return not is_only_a_result(config, unchecked_state(checkpoint))


def settle_reward_functions(config: Config, functions: tuple[Function, ...]) -> Config:
    """The config names the functions that came from Python, so that a later launch without them is refused."""
    if not functions:
        return config
    if not all(map(callable, functions)):
        raise ConfigError("reward_fn must be a callable, or a list of them.")
    names = names_of(functions)
    key = "reward.custom_reward_function"
    return config.with_values({f"{key}.path": FROM_PYTHON, f"{key}.name": names if names[1:] else names[0]})


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def settle_hardware(config: Config) -> Config:
    trainer = config.trainer
    rollout = config.actor_rollout_ref.rollout.name
    has_vllm = find_spec("vllm") is not None
    if rollout == "vllm" and not has_vllm:
        raise ConfigError(
            'actor_rollout_ref.rollout.name=vllm, but vLLM is not installed. Run pip install ".[vllm]" in the '
            "verl_lite checkout, or set actor_rollout_ref.rollout.name=hf."
        )
    gpus = 0 if trainer.device == "cpu" else _visible_gpus(config)
    device = "cuda" if gpus else "cpu"
    if rollout == "auto":
        rollout = "vllm" if gpus and has_vllm else "hf"
    if rollout == "vllm":
        _warn_of_untested_vllm()
    workers: dict[str, Any] = {"trainer.n_gpus_per_node": trainer.n_gpus_per_node or gpus or 1}
    if trainer.v1.is_separate and gpus and not _spans_a_cluster(config):
        workers = _split_gpus(config, gpus)
    if trainer.v1.is_separate and gpus:
        workers[f"{ROLLOUT}.standalone_gpu_memory_utilization"] = _standalone_share(config)
    return config.with_values(
        workers
        | {
            "trainer.device": device,
            "trainer.precision": trainer.precision if trainer.precision != "auto" else "bf16" if gpus else "fp32",
            "actor_rollout_ref.rollout.name": rollout,
        }
    )


def _standalone_share(config: Config) -> float:
    rollout = config.actor_rollout_ref.rollout
    if rollout.standalone_gpu_memory_utilization or is_set(config, f"{ROLLOUT}.gpu_memory_utilization"):
        return rollout.standalone().gpu_memory_utilization
    return STANDALONE_SHARE


def _split_gpus(config: Config, gpus: int) -> dict[str, Any]:
    """On one machine, the trainer takes what the rollout leaves, or half. The rollout takes as many, if it can."""
    keys = "trainer.n_gpus_per_node", "actor_rollout_ref.rollout.n_gpus_per_node"
    trainer, rollout = (value_of(config, key) for key in keys)
    trainer = trainer or max(1, gpus - rollout if rollout else gpus // 2)
    rollout = rollout or max(1, min(trainer, gpus - trainer))
    if trainer + rollout > gpus:
        raise ClusterError(
            f"separate_async needs {trainer + rollout} GPUs ({keys[0]}={trainer} and {keys[1]}={rollout}), but only "
            f"{gpus} are visible. Lower those, join a cluster with RAY_ADDRESS, or use colocate_async."
        )
    return dict(zip(keys, (trainer, rollout), strict=True))


def _spans_a_cluster(config: Config) -> bool:
    return max(config.trainer.nnodes, config.rollout_layout[0]) > 1 or cluster.joins_a_cluster()


def _warn_of_untested_vllm() -> None:
    """vLLM's loader and its cache change from release to release."""
    with suppress(PackageNotFoundError):
        installed = version("vllm")
        if installed.partition("+")[0] != TESTED_VLLM:
            log.warning(f"vLLM {installed} is installed, and verl_lite is tested only with {TESTED_VLLM}.")


def _visible_gpus(config: Config) -> int:
    trainer = config.trainer
    wanted = config.trainer.n_gpus_per_node
    if _spans_a_cluster(config):
        if wanted and trainer.device == "cuda":
            return wanted  # The nodes may still be starting: the placement waits for them.
        cluster.connect(max(trainer.nnodes, config.rollout_layout[0]))
        gpus = cluster.gpus_per_node()
    else:
        gpus = torch.cuda.device_count()
        if 0 < gpus < (wanted or 0):
            raise ClusterError(f"trainer.n_gpus_per_node={wanted}, but only {gpus} GPU(s) are visible.")
    if not gpus and (wanted or trainer.device == "cuda"):
        asked = f"trainer.n_gpus_per_node={wanted}" if wanted else "trainer.device=cuda"
        raise ClusterError(f"{asked}, but no GPU is visible. To run the workers on the CPU, set trainer.device=cpu.")
    return gpus
