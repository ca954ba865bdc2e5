"""The entropy, and how far the trainer is from the rollout that sampled the tokens.

The workers reduce their tokens to one record a row, and the driver adds up the records.
"""

import numpy as np

from verl_lite.batch import Ragged

RECORD = np.dtype([(name, np.float64) for name in ("entropy", "probs", "probs_max", "log_probs", "log_probs_max")])


def row_statistics(log_probs: Ragged, entropy: Ragged, rollout_log_probs: Ragged, mask: Ragged) -> np.ndarray:
    records = np.zeros(len(mask), RECORD)
    for row, sampled in enumerate(mask):
        trainer = log_probs[row][sampled]
        rollout = rollout_log_probs[row][sampled]
        records["entropy"][row] = entropy[row][sampled].sum(dtype=np.float64)
        for name, gaps in {"probs": np.exp(trainer) - np.exp(rollout), "log_probs": trainer - rollout}.items():
            records[name][row] = np.abs(gaps).sum(dtype=np.float64)
            records[f"{name}_max"][row] = np.abs(gaps).max(initial=0)
    return records


def policy_metrics(records: np.ndarray, tokens: int) -> dict[str, float]:
    metrics = {"actor/entropy": float(records["entropy"].sum() / tokens)}
    for name in ("probs", "log_probs"):
        metrics[f"training/rollout_{name}_diff_mean"] = float(records[name].sum() / tokens)
        metrics[f"training/rollout_{name}_diff_max"] = float(records[f"{name}_max"].max())
    return metrics
