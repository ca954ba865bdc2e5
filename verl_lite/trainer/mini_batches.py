"""Which rows each optimizer update gets, and how much each token weighs. Both are fixed before any split over ranks."""

from collections.abc import Iterator

import numpy as np

from verl_lite.algorithms.aggregation import loss_weights
from verl_lite.batch import Batch
from verl_lite.config.roles import ActorConfig, Aggregation, CriticConfig
from verl_lite.config.schema import Config
from verl_lite.episodes.collate import for_each_row, sum_by_episode


def mini_batches(batch: Batch, config: Config, settings: ActorConfig | CriticConfig, step: int) -> Iterator[Batch]:
    """A mini-batch holds all the episodes of `ppo_mini_batch_size` prompts."""
    prompts = config.data.train_batch_size
    size = settings.ppo_mini_batch_size
    for epoch in range(settings.ppo_epochs):
        random = np.random.default_rng([config.trainer.seed, step, epoch])
        place_of_group = random.permutation(prompts) if settings.shuffle else np.arange(prompts)
        mini_batch_of_row = place_of_group[batch["group"]] // size
        for number in range(prompts // size):
            rows = np.flatnonzero(mini_batch_of_row == number)
            if len(rows):
                yield batch.take(rows)


def token_weights(mini: Batch, mode: Aggregation, max_response_length: float) -> np.ndarray:
    """For each row, the weight of each of its tokens. The sequences of an episode count as one response."""
    by_episode = loss_weights(sum_by_episode(mini, mini["tokens"]), mode, max_response_length)
    return for_each_row(mini, by_episode).astype(np.float32)
