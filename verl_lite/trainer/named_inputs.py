"""What an estimator or a loss can ask of a batch by name."""

from typing import Any

import numpy as np

from verl_lite.batch import Batch
from verl_lite.data_hooks.columns import column_of
from verl_lite.errors import Failure, RewardError
from verl_lite.preflight.context import RunContext
from verl_lite.registry import TOKEN_INPUTS


def named_input(context: RunContext, step: int, batch: Batch, name: str) -> Any:
    """A `Ragged` over the sampled tokens; or for each response a reward component, or else its row's column."""
    if name in TOKEN_INPUTS:
        if name not in batch:
            raise KeyError(f"To read {name}, register the function with needs=[{name!r}]")
        return batch[name].where(batch["loss_mask"])
    values = [extras.get(name) for extras in batch["extras"]]
    if all(value is None for value in values):
        values = [column_of(prompt, name) for prompt in batch["prompt"]]
    # A misspelt name shows at the first step. Later, a component may merely apply to none of a step's rows.
    if step == 1 and all(value is None for value in values) and not _is_known(context, name):
        known = sorted({*batch["extras"][0], *batch["prompt"][0].columns, *batch["prompt"][0].extra_info})
        message = f"The algorithm reads {name!r}, but no reward component or column has that name: {', '.join(known)}."
        raise RewardError(Failure("reward", message))
    if all(isinstance(value, int | float | None) for value in values):
        return np.array(values, float)
    return np.fromiter(values, object, len(values))


def numeric_input(context: RunContext, step: int, batch: Batch, name: str) -> np.ndarray:
    """For a loss, which gets tensors. A table's cells are text, so they are converted."""
    try:
        return np.array(named_input(context, step, batch, name), np.float32)
    except (TypeError, ValueError) as error:
        raise RewardError(Failure("reward", f"The loss reads {name!r}, which must be numbers: {error}")) from None


def _is_known(context: RunContext, name: str) -> bool:
    functions = context.config.reward.custom_reward_function.names
    return name in functions or any(column_of(prompt, name) is not None for prompt in context.inputs.train)
