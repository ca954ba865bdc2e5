"""The checks that only running workers can answer. They still come before the first step."""

import logging
import os
import tempfile

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.keys import value_of
from verl_lite.config.plan import ROLLOUT, passes_in_use
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup, register
from verl_lite.controller.dispatch import gathered
from verl_lite.errors import ClusterError, ModelError, name_ranks
from verl_lite.models.census import Census, lost_values
from verl_lite.preflight.machine import host_bytes, smallest_gpu_bytes
from verl_lite.preflight.memory.refusal import Hardware, check_memory
from verl_lite.preflight.settle import FOLDERS_OR_HUB_NAMES
from verl_lite.rollout.interface import LOG_PROBS
from verl_lite.run.context import RunContext
from verl_lite.workers.actor import Actor
from verl_lite.workers.role import ModelRole
from verl_lite.workers.rollout import Rollout

log = logging.getLogger("verl_lite")
# A GPU's attention kernels may round fp32 to TF32.
SYNC_TOLERANCE = {("fp32", "cpu"): 1e-3, ("fp32", "cuda"): 0.01, ("bf16", "cpu"): 0.1, ("bf16", "cuda"): 0.1}


def check_visible_on_nodes(config: Config, workers: RayWorkerGroup) -> None:
    keys = (*FOLDERS_OR_HUB_NAMES, "reward.custom_reward_function.path", "trainer.resume_from_path")
    values = {key: value_of(config, key) for key in keys}
    paths = {key: path for key, path in values.items() if path and os.path.exists(path)}
    run = config.trainer.default_local_dir
    # A new file, because a folder of the same name on a node's own disk is not the same folder.
    with tempfile.NamedTemporaryFile(dir=run, prefix=".shared-") as marker:
        for key, path in ({"trainer.default_local_dir": marker.name} | paths).items():
            hosts = workers.hosts_missing(path)
            if hosts:
                raise ClusterError(
                    f"{key}={value_of(config, key)} is not shared with {', '.join(hosts)}. "
                    "Put it on a file system that every node mounts."
                )


class _Gauge:
    @register()
    def read(self) -> tuple[int | None, int]:
        return smallest_gpu_bytes(), host_bytes()


def check_workers_memory(context: RunContext, workers: RayWorkerGroup) -> None:
    """For a driver that sees no GPU, as on a cluster's head. This check comes before any model loads."""
    if context.config.trainer.device == "cuda" and smallest_gpu_bytes() is None:
        workers.add_role("gauge", _Gauge)
        devices, hosts = zip(*gathered(workers.role("gauge", _Gauge).read()), strict=True)
        check_memory(context.config, context.inputs, Hardware(min(devices), min(hosts), chooses=False))


def check_loaded_models(context: RunContext, workers: RayWorkerGroup) -> None:
    config = context.config
    passes = context.plan.passes
    for role in ("actor", "ref", "teacher", "critic"):
        if role not in passes:
            continue
        facts = workers.role(role, ModelRole).describe()
        if not facts["why_not_packed"]:
            log.info(f"The {role} runs with {', '.join(facts['paths'])}.")
            continue
        batches = "in padded batches" if facts["layout"] == "padded" else "one sequence at a time"
        problem = f"The {role} runs its stock forward, {batches}, because {facts['why_not_packed']}."
        if passes[role].sequence_parallel > 1:
            raise ModelError(
                f"{problem} Sequence parallelism cannot work: set {passes_in_use(config)[role].ulysses}=1."
            )
        log.warning(problem)


def check_rollout(config: Config, role: Rollout, trials: list[Batch], actor: Actor) -> None:
    """Names alone do not show that each tensor reached its place, so the two sides' results are compared."""
    paths = role.describe()
    if paths:
        log.info(f"The rollout runs with {', '.join(paths)}.")
    rollout = config.actor_rollout_ref.rollout
    trainer = config.trainer
    limit = rollout.weight_sync_tolerance or SYNC_TOLERANCE[trainer.precision, trainer.device]
    if not rollout.weight_sync_tolerance:  # A rollout that is meant to differ holds other values.
        _check_census(config, trials, gathered(actor.census())[0])
    gaps = {rank: gap for rank, gap in enumerate(_gaps_by_rank(trials, actor)) if not gap <= limit}
    if gaps:
        raise ModelError(
            f"The {rollout.name} rollout does not compute what the trainer does. With the same weights, its log-probs "
            f"on {name_ranks(list(gaps))} are off by {max(gaps.values()):.2g} of their spread, where "
            f"{trainer.precision} explains {limit:g}. It has loaded a tensor wrongly, or runs the model in another way."
            f"\n{_advice(rollout.name)}"
        )


def _check_census(config: Config, trials: list[Batch], sent: Census) -> None:
    """In bf16, a lost layer may move the log-probs by less than their tolerance. vLLM rewrites some vectors."""
    rollout = config.actor_rollout_ref.rollout
    size = rollout.tensor_model_parallel_size
    for first in range(0, len(trials), size):
        shards = [trial.meta["census"] for trial in trials[first : first + size]]
        lost = lost_values(sent, shards, compares_vectors=rollout.name == "hf")
        if lost:
            parts = ", ".join(f"{count:,} values of {part}" for part, count in list(lost.items())[:6])
            raise ModelError(
                f"The weight sync did not bring the whole model to the {rollout.name} rollout on "
                f"{name_ranks(list(range(first, first + size)))}. It lacks {parts}.\n{_advice(rollout.name)}"
            )


def _advice(engine: str) -> str:
    other_engine = f"Try {ROLLOUT}.name=hf. " if engine == "vllm" else ""
    return f"{other_engine}If that is intended, as with a quantized rollout, raise {ROLLOUT}.weight_sync_tolerance."


def _gaps_by_rank(trials: list[Batch], actor: Actor) -> list[float]:
    """How far the log-probs of a few samples are from the actor's, as a share of their spread."""
    samples = Batch.concat([trial.select("prompt_ids", "response_ids", "media") for trial in trials])
    expected = actor.score_trial(Batch(samples.columns | {"prefix": np.arange(len(samples))}))["log_probs"].values
    gaps = []
    # No stop token ends a trial early, so all ranks have as many tokens.
    for trial, trainers in zip(trials, np.split(expected, len(trials)), strict=True):
        gaps.append(float(np.abs(trial[LOG_PROBS].values - trainers).mean() / (trainers.std() + 0.05)))
    return gaps
