"""The checks that only running workers can answer. They still come before the first step."""

import logging
import os
import tempfile

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.keys import value_of
from verl_lite.config.plan import ROLLOUT, passes_in_use
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.errors import ClusterError, ModelError, name_ranks
from verl_lite.preflight.context import RunContext
from verl_lite.preflight.settle import FOLDERS_OR_HUB_NAMES
from verl_lite.workers.actor import Actor
from verl_lite.workers.role import ModelRole
from verl_lite.workers.rollout_workers import RolloutWorkers

log = logging.getLogger("verl_lite")
# A GPU's attention kernels may round fp32 to TF32.
SYNC_TOLERANCE = {("fp32", "cpu"): 1e-3, ("fp32", "cuda"): 0.01, ("bf16", "cpu"): 0.1, ("bf16", "cuda"): 0.1}


def check_visible_on_nodes(config: Config, workers: RayWorkerGroup) -> None:
    keys = (*FOLDERS_OR_HUB_NAMES, "reward.custom_reward_function.path", "trainer.resume_from_path")
    paths = {key: path for key in keys if (path := value_of(config, key)) and os.path.exists(path)}
    run = config.trainer.default_local_dir
    # A new file, because a folder of the same name on a node's own disk is not the same folder.
    with tempfile.NamedTemporaryFile(dir=run, prefix=".shared-") as marker:
        for key, path in ({"trainer.default_local_dir": marker.name} | paths).items():
            if hosts := workers.hosts_missing(path):
                raise ClusterError(
                    f"{key}={value_of(config, key)} is not shared with {', '.join(hosts)}. "
                    "Put it on a file system that every node mounts."
                )


def check_loaded_models(context: RunContext, workers: RayWorkerGroup) -> None:
    config, passes = context.config, context.plan.passes
    for role in (role for role in ("actor", "ref", "teacher", "critic") if role in passes):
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


def check_rollout(config: Config, workers: RolloutWorkers, actor: Actor, version: int) -> None:
    """Names alone do not show that each tensor reached its place, so the two sides' results are compared."""
    if paths := workers.role.describe():
        log.info(f"The rollout runs with {', '.join(paths)}.")
    rollout, trainer = config.actor_rollout_ref.rollout, config.trainer
    limit = rollout.weight_sync_tolerance or SYNC_TOLERANCE[trainer.precision, trainer.device]
    trials = workers.sample_trial(version)
    gaps = {rank: gap for rank, gap in enumerate(_gaps_by_rank(trials, actor)) if not gap <= limit}
    if gaps:
        other_engine = f"Try {ROLLOUT}.name=hf. " if rollout.name == "vllm" else ""
        raise ModelError(
            f"The {rollout.name} rollout does not compute what the trainer does. With the same weights, its log-probs "
            f"on {name_ranks(list(gaps))} are off by {max(gaps.values()):.2g} of their spread, where "
            f"{trainer.precision} explains {limit:g}. It has loaded a tensor wrongly, or runs the model in another way."
            f"\n{other_engine}If the difference is intended, as with a quantized rollout, "
            f"raise {ROLLOUT}.weight_sync_tolerance."
        )


def _gaps_by_rank(trials: list[Batch], actor: Actor) -> list[float]:
    """How far the log-probs of a few samples are from the actor's, as a share of their spread."""
    samples = Batch.concat(trials).select("prompt_ids", "response_ids")
    expected = actor.score_trial(samples.with_columns(prefix=np.arange(len(samples))))["log_probs"].values
    by_rank = zip(trials, np.split(expected, len(trials)), strict=True)  # No stop token ends a trial early.
    return [float(np.abs(trial["log_probs"].values - ours).mean() / (ours.std() + 0.05)) for trial, ours in by_rank]
