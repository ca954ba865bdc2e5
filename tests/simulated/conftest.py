from contextlib import nullcontext
from itertools import count

import pytest

from tests.runs import MODEL, ROLLOUT, VARIED, Run
from tests.simulated.cards import show_to_the_driver
from verl_lite import load_config

PLUGIN = f"{MODEL}.external_lib=tests.simulated.plugin"


@pytest.fixture(scope="module")
def cards():
    """The tests' Ray is started anew, with GPUs to hand out."""
    from verl_lite.controller import cluster

    with pytest.MonkeyPatch.context() as patch:
        show_to_the_driver(patch)
        cluster.disconnect()
        cluster.connect()
        yield
        cluster.disconnect()


@pytest.fixture(scope="module")
def train_on(cards, tiny, tmp_path_factory):
    """Runs the real trainer on two ranks of "cpu" or of the simulated "cuda", whose workers are kept between runs."""
    from verl_lite.trainer import deployment, ray_trainer

    groups, numbers, root = {}, count(), tmp_path_factory.mktemp("runs")
    start_workers = deployment.start_workers

    def reuse_workers(config, beside=None):
        key = config.trainer.device, bool(beside)
        if key not in groups or groups[key].closed:
            groups[key] = start_workers(config, beside)
        return nullcontext(groups[key])

    def run(device, *overrides, folder=None):
        folder = folder or root / str(next(numbers))
        settings = [*VARIED, f"trainer.device={device}", "trainer.n_gpus_per_node=2", f"{ROLLOUT}.name=hf"]
        settings += [f"trainer.rollout_data_dir={folder}/rollouts", *([PLUGIN] if device == "cuda" else [])]
        ray_trainer.RayPPOTrainer(load_config(tiny.overrides(folder, *settings, *overrides))).fit()
        return Run(folder)

    run.workers = lambda: groups["cuda", False]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deployment, "start_workers", reuse_workers)
        yield run
    for group in groups.values():
        group.close()
