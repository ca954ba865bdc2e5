"""Checks this machine: folders, shared memory, and whether the run is likely to fit."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

import psutil
import torch

from verl_lite.config.plan import make_plan
from verl_lite.config.roles import FsdpConfig
from verl_lite.config.schema import Config
from verl_lite.engine.memory import GIB
from verl_lite.errors import ClusterError
from verl_lite.preflight.inputs import Inputs
from verl_lite.preflight.models import ModelFacts

log = logging.getLogger("verl_lite")
SHARED_MEMORY = Path("/dev/shm")
SHARED_MEMORY_MIB_A_WORKER = 128


def check_folders(config: Config) -> None:
    for name in ("default_local_dir", "rollout_data_dir", "validation_data_dir"):
        if folder := getattr(config.trainer, name):
            existing = next(place for place in (Path(folder), *Path(folder).parents) if os.path.exists(place))
            try:
                with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
                    probe.write(b"x")
            except OSError as error:
                raise ClusterError(
                    f"trainer.{name}={folder} cannot be written: {existing}: {error.strerror}."
                ) from None


def check_shared_memory(config: Config, folder: Path = SHARED_MEMORY) -> None:
    needed = SHARED_MEMORY_MIB_A_WORKER * (config.trainer.n_gpus_per_node or 1)
    if folder.is_dir() and (free := shutil.disk_usage(folder).free >> 20) < needed:
        raise ClusterError(
            f"{folder} has {free} MiB free, and Ray and the collectives need at least {needed} MiB. Workers would "
            "die of SIGBUS. Docker gives 64 MB by default: start the container with --shm-size=10g."
        )


def estimate_memory(config: Config, inputs: Inputs) -> float:
    """GiB on one device during an update, roughly. It warns where that is more than there is."""
    roles, trainer = config.actor_rollout_ref, config.trainer
    width = 2 if trainer.precision == "bf16" else 4

    def resident(model: ModelFacts, fsdp: FsdpConfig, bytes_each: int, always: bool = False) -> float:
        shards = fsdp.fsdp_size if 0 < fsdp.fsdp_size < trainer.world_size else trainer.world_size
        away = fsdp.param_offload and trainer.device == "cuda" and not always
        return 0 if away else model.parameters * bytes_each / shards

    # Trained weights have a gradient and two AdamW moments, all in fp32.
    total = resident(inputs.actor, roles.actor.fsdp_config, 4 if roles.model.uses_lora else 16, always=True)
    if config.uses_reference and not roles.model.uses_lora:
        total += resident(inputs.actor, roles.ref.fsdp_config, width)
    if inputs.critic:
        total += resident(inputs.critic, config.critic.fsdp, 12)
    if inputs.reward_model:
        total += resident(inputs.reward_model.model, config.reward.reward_model.fsdp, width)
    rollout_weights = inputs.actor.parameters * width / roles.rollout.tensor_model_parallel_size
    total = (total + max(rollout_weights, _activations(config, inputs.actor) * width)) / GIB
    _warn_if_too_large(config, total)
    return total


def _activations(config: Config, actor: ModelFacts) -> float:
    plan = make_plan(config).passes["actor"]
    tokens = min(plan.rows_per_rank, plan.max_rows or plan.rows_per_rank) * config.max_sequence_length
    tokens = min(tokens, plan.max_tokens or tokens)
    layers, in_a_layer = actor.config.num_hidden_layers, 24
    recomputes = config.actor_rollout_ref.model.enable_gradient_checkpointing
    per_token = actor.config.hidden_size * (layers + 2 * in_a_layer if recomputes else layers * in_a_layer)
    return tokens / plan.sequence_parallel * per_token


def _warn_if_too_large(config: Config, needed_gib: float) -> None:
    if config.trainer.device == "cpu":
        present = psutil.virtual_memory().total / (config.trainer.n_gpus_per_node or 1) / GIB
    elif torch.cuda.is_available():
        present = torch.cuda.get_device_properties(0).total_memory / GIB
    else:
        return
    if needed_gib > present:
        log.warning(
            f"This run may not fit: it needs an estimated {needed_gib:.0f} GiB a device, and has {present:.0f}. "
            "Use more devices or actor_rollout_ref.model.lora_rank, lower actor_rollout_ref.actor."
            "ppo_max_token_len_per_gpu or the micro-batch size, or set param_offload on the other roles."
        )
