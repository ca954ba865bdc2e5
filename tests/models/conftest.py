import pytest

from tests.runs import ACTOR, MODEL, VARIED

ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")


@pytest.fixture
def one_step(train, tiny):
    return lambda model, *more, workers=2, **how: train(
        *ONE_STEP,
        f"data.train_files={tiny.folder}/uneven.jsonl",
        f"{MODEL}.path={model}",
        *more,
        workers=workers,
        **how,
    )
