"""Adds each row's teacher's view of its tokens to the batch."""

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.distillation import DistillationConfig
from verl_lite.preflight.teachers import teacher_of
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.updates import TOKENS
from verl_lite.workers.group import Models


def add_teacher_columns(batch: Batch, config: DistillationConfig, models: Models, metrics: StepMetrics) -> Batch:
    names = np.array([teacher_of(config, prompt) for prompt in batch["prompt"]])
    rows = {name: np.flatnonzero(names == name).tolist() for name in dict.fromkeys(names.tolist())}
    parts = [
        metrics.measure("teacher", models.teachers.compute_log_prob, batch.select(*TOKENS).take(some), name)
        for name, some in rows.items()
    ]
    found = Batch.reassemble(parts, list(rows.values()))
    return batch.with_columns(**{f"teacher_{name}": column for name, column in found.columns.items()})
