import pytest

from tests.runs import ACTOR, MODEL

pytestmark = pytest.mark.long

SCORE = "val-core/copy/acc/mean@1"
LONG_RUN = ("trainer.total_training_steps=100", "trainer.test_freq=100", "trainer.val_before_train=true")
RECIPES = {
    "grpo": ["data.train_batch_size=16", "actor_rollout_ref.rollout.n=8", f"{ACTOR}.optim.lr=5e-4"],
    "ppo": [
        "algorithm.adv_estimator=gae",
        "data.train_batch_size=32",
        f"{ACTOR}.optim.lr=5e-4",
        "critic.optim.lr=1e-3",
    ],
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_random_model_learns_the_task(name, train):
    metrics = train(*LONG_RUN, f"{MODEL}.enable_gradient_checkpointing=false", *RECIPES[name]).metrics
    assert [line["step"] for line in metrics] == list(range(101))
    assert metrics[0][SCORE] < 0.2
    assert metrics[-1][SCORE] >= 0.9
