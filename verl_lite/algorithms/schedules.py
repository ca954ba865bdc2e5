"""The learning rate as a function of the step, so that a checkpoint needs no scheduler state."""

import math

from verl_lite.config.roles import OptimConfig


def learning_rate(config: OptimConfig, steps_done: int, total_steps: int) -> float:
    warmup = config.lr_warmup_steps if config.lr_warmup_steps > 0 else int(config.lr_warmup_steps_ratio * total_steps)
    if steps_done < warmup:
        return config.lr * steps_done / warmup
    if config.lr_scheduler_type == "constant":
        return config.lr
    elapsed = (steps_done - warmup) / max(total_steps - warmup, 1)
    height = (1 + math.cos(2 * math.pi * config.num_cycles * elapsed)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * height)
