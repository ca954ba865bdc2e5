"""A finished run keeps its weights, and what that means for the next launch in its folder."""

import shutil

import pytest

from tests.runs import ACTOR, MODEL, VARIED, Run
from tests.tiny import REWARDS, save_model
from tests.trainer.test_checkpoints import checkpoints, steps
from verl_lite import RayPPOTrainer, load_config

QUICK = (*VARIED, "reward.num_workers=0")


@pytest.fixture(scope="module")
def launch(tiny, on_warm_workers):
    def fit(folder, *more, reward_fn=()):
        overrides = [one for one in tiny.overrides(folder, *QUICK) if not one.startswith("trainer.save_last")]
        with on_warm_workers():
            return RayPPOTrainer(load_config([*overrides, steps(1), *more]), reward_fn).fit()

    return fit


@pytest.fixture(scope="module")
def original(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    launch(folder, "trainer.save_freq=-1")
    return folder


@pytest.fixture
def finished(original, tmp_path):
    return Run(shutil.copytree(original, tmp_path / "run"))


def set_aside(run):
    return [path.name for path in run.folder.glob("superseded/*/global_step_*")]


def test_the_same_command_trains_no_more_and_more_steps_go_on(launch, finished):
    assert checkpoints(finished) == [1]
    assert launch(finished.folder)["critic/score/mean"] == finished.metrics[0]["critic/score/mean"]
    assert len(finished.events("start")) == 1
    launch(finished.folder, steps(2))
    assert checkpoints(finished) == [1, 2] and finished.events("resume")[0]["message"] == "From step 1"


@pytest.mark.parametrize("change", ["optim.lr", "content of reward", "the model"])
def test_another_experiment_starts_again_and_the_result_is_kept(change, launch, tiny, tmp_path):
    run = Run(tmp_path / "run")
    (tmp_path / "reward.py").write_text(REWARDS)
    model = shutil.copytree(tiny.model, tmp_path / "model")
    settings = [f"reward.custom_reward_function.path={tmp_path}/reward.py", f"{MODEL}.path={model}"]
    launch(run.folder, *settings)
    if change == "optim.lr":
        settings.append(f"{ACTOR}.optim.lr=0.5")
    elif change == "the model":
        save_model(model, seed=5)
    else:
        (tmp_path / "reward.py").write_text(REWARDS.replace("% 100", "% 50"))
    launch(run.folder, *settings)
    assert checkpoints(run) == [1] and set_aside(run) == ["global_step_1"] and not run.events("resume")
    assert change in run.events("warning")[0]["message"]


def test_a_reward_from_python_may_have_been_edited(launch, tmp_path):
    launch(tmp_path, reward_fn=lambda: 1)
    assert launch(tmp_path, reward_fn=lambda: 2)["critic/score/mean"] == 2
    assert set_aside(Run(tmp_path)) == ["global_step_1"]


def test_val_only_judges_the_result_and_saves_nothing(launch, finished):
    assert launch(finished.folder, "trainer.val_only=true", "data.val_max_samples=2")["step"] == 1
    assert checkpoints(finished) == [1] and not list(finished.folder.glob("evaluations/*/global_step_*"))


def test_the_key_turns_it_off(launch, tmp_path):
    launch(tmp_path, "trainer.save_last=false")
    assert checkpoints(Run(tmp_path)) == []
