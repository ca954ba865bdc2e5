"""The checks that only running workers can answer. They still come before the first step."""

import logging
import os
import tempfile

from verl_lite.config.keys import value_of
from verl_lite.config.plan import make_plan, passes_in_use
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.errors import ClusterError, ModelError
from verl_lite.preflight.settle import FOLDERS_OR_HUB_NAMES

log = logging.getLogger("verl_lite")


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


def check_loaded_models(config: Config, workers: RayWorkerGroup) -> None:
    passes = make_plan(config).passes
    for role in (role for role in ("actor", "ref", "critic") if role in passes):
        facts = workers[role].describe()
        if not facts["why_not_packed"]:
            log.info(f"The {role} runs with {', '.join(facts['paths'])}.")
            continue
        problem = f"The {role} runs its stock forward, one sequence at a time, because {facts['why_not_packed']}."
        if passes[role].sequence_parallel > 1:
            raise ModelError(
                f"{problem} Sequence parallelism cannot work: set {passes_in_use(config)[role].ulysses}=1."
            )
        log.warning(problem)
    if paths := workers["rollout"].describe():
        log.info(f"The rollout runs with {', '.join(paths)}.")
