import os
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import count

import pytest

from tests.runs import Run
from verl_lite import load_config
from verl_lite.utils import redaction

# Tiny models gain nothing from threads, and lose a lot when the cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def no_secret_outlives_its_test():
    yield
    redaction._masks.clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import Tiny

    return Tiny.create(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def warm_workers():
    """Real worker processes, kept between tests because starting them takes most of a tiny run."""
    groups = {}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture(scope="session")
def on_warm_workers(warm_workers):
    """Within this context, the product takes the kept workers in place of new ones.

    A run on one rank needs none, and trains in this process, unless the test asks for `on_ray`.
    """
    from tests.in_process import InProcessGroup
    from verl_lite.trainer import deployment

    start_workers = deployment.start_workers

    def reuse_workers(config, beside=None, on_ray=False):
        if config.trainer.world_size == 1 and not (on_ray or config.trainer.v1.is_separate):
            return InProcessGroup(config)
        key = ("rollout", config.rollout_layout) if beside else config.trainer.world_size
        if key not in warm_workers or warm_workers[key].closed:
            warm_workers[key] = start_workers(config, beside)
        if library := config.actor_rollout_ref.model.external_lib:  # New workers would import it as they start.
            warm_workers[key].add_role("external_lib", partial(import_module, library))
        return nullcontext(warm_workers[key])

    @contextmanager
    def reusing(on_ray=False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(deployment, "start_workers", partial(reuse_workers, on_ray=on_ray))
            patch.setattr("verl_lite.controller.cluster.left_as_found", nullcontext)
            yield

    return reusing


@pytest.fixture(scope="session")
def train_as_given(on_warm_workers):
    """Runs the real trainer. With `fresh`, it starts workers of its own, as a user's run does."""
    from verl_lite.trainer import ray_trainer

    def run(overrides, config_name="ppo_trainer", fresh=False, on_ray=False):
        with nullcontext() if fresh else on_warm_workers(on_ray):
            ray_trainer.RayPPOTrainer(load_config(overrides, config_name)).fit()

    return run


@pytest.fixture(scope="session")
def train(tiny, train_as_given, tmp_path_factory):
    """The same on the tiny task. Returns the `Run`.

    The tiny task's quick reward functions run in the driver: starting their processes would take half of the run.
    """
    numbers, root = count(), tmp_path_factory.mktemp("runs")

    def run(*overrides, workers=1, folder=None, fresh=False, on_ray=False):
        has_own_reward = any("custom_reward_function.path" in one or "slow_for_g" in one for one in overrides)
        if not (has_own_reward or fresh or on_ray):
            overrides = ("reward.num_workers=0", *overrides)
        on_ray = on_ray or any("external_lib=tests.planted" in one for one in overrides)  # A fault needs a process.
        folder = folder or root / str(next(numbers))
        dumps = [f"trainer.rollout_data_dir={folder}/rollouts", f"trainer.validation_data_dir={folder}/validation"]
        settings = tiny.overrides(folder, f"trainer.n_gpus_per_node={workers}", *dumps, *overrides)
        train_as_given(settings, fresh=fresh, on_ray=on_ray)
        return Run(folder)

    return run
