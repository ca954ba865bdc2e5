"""Runs one validation for each of a model's checkpoints, on one set of workers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from verl_lite.controller.watchdog.driver import DriverWatch
from verl_lite.episodes.collector import Collector
from verl_lite.episodes.episode import Group
from verl_lite.errors import RunFailedError
from verl_lite.evaluation.targets import Target
from verl_lite.run import names
from verl_lite.run.context import RunContext
from verl_lite.run.run_folder import RunFolder
from verl_lite.run.state import TrainState
from verl_lite.run.stopping import StopRequest
from verl_lite.trainer.deployment import Deployment
from verl_lite.trainer.restarts import Restarts


def sample_targets(
    context: RunContext, targets: Sequence[Target], folder: RunFolder, on_result: Callable[[Target, list[Group]], None]
) -> None:
    config = context.config
    watch = DriverWatch(config.watchdog)
    try:
        with watch.watching(folder.path / names.FAILURE), ExitStack() as cleanup:
            with watch.slow():
                deployment = Deployment(context, folder, Restarts(0, StopRequest()), cleanup)
                deployment.load_models()
                rollout = deployment.start_rollout(0, watch)
                prompts = TrainState.start(config, context.inputs.train).prompts
                collector = Collector(context, prompts, deployment.models, rollout)
                cleanup.callback(collector.close)
            for version, target in enumerate(targets, 1):
                if target.manifest:
                    deployment.models.actor.load(Path(target.path, "actor"))
                groups = collector.validate(version)
                with watch.slow():
                    on_result(target, groups)
    except RunFailedError as error:
        folder.write_failure(error.failure)
        raise
