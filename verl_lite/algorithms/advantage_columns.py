"""From an estimator's result to the columns that an update reads, and to their metrics."""

import numpy as np

from verl_lite.algorithms.advantages import AdvantageInputs, Estimate
from verl_lite.batch import Batch, Ragged


def advantage_columns(inputs: AdvantageInputs, advantages: Estimate, returns: Estimate, batch: Batch) -> Batch:
    """`advantages`, `returns` and `mean_advantage` for the batch's rows. The metrics are in its `meta`.

    An estimate with one number an episode stays one number a row. The workers spread it over the tokens.
    """
    episode_of_row = np.unique(batch["episode"], return_inverse=True)[1]

    def as_column(estimate: Estimate) -> Estimate:
        if isinstance(estimate, Ragged):
            return batch["loss_mask"].filled_with(estimate.values.astype(np.float32, copy=False))
        return estimate[episode_of_row].astype(np.float32)

    means = advantages.row_sums() / inputs.lengths if isinstance(advantages, Ragged) else advantages
    columns = {"advantages": as_column(advantages), "mean_advantage": means[episode_of_row]}
    if inputs.values is not None:  # Only a critic learns from the returns.
        columns["returns"] = as_column(returns)
    return Batch(columns, {"metrics": _metrics(inputs, advantages, returns)})


def _metrics(inputs: AdvantageInputs, advantages: Estimate, returns: Estimate) -> dict[str, float]:
    metrics = {}
    moments = {"advantages": inputs.moments(advantages), "returns": inputs.moments(returns)}
    if inputs.values is not None:
        assert isinstance(returns, Ragged)
        moments["values"] = inputs.moments(inputs.values)
        errors = inputs.moments(returns.like(returns.values - inputs.values.values))
        metrics["critic/vf_explained_var"] = 1 - errors.variance / (moments["returns"].variance + 1e-5)
    for name, found in moments.items():
        metrics[f"critic/{name}/mean"] = found.mean
        metrics[f"critic/{name}/max"] = found.max
        metrics[f"critic/{name}/min"] = found.min
    return metrics


def per_token(column: Estimate, mask: Ragged) -> Ragged:
    """A column with one number a row gets that number on each token of the mask."""
    if isinstance(column, Ragged):
        return column
    return mask.like(np.where(mask.values, mask.spread(column).values, 0))
