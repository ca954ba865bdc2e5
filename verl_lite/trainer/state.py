"""All that the driver must remember between steps. Sampling seeds and learning rates follow from the step."""

from dataclasses import dataclass
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.sampler import PromptSampler


@dataclass
class TrainState:
    """`step` counts finished steps."""

    sampler: PromptSampler
    kl_coef: float
    step: int = 0
    best_step: int | None = None
    best_value: float | None = None

    @classmethod
    def start(cls, config: Config, rows: int, saved: dict[str, Any] | None = None) -> "TrainState":
        seed = config.trainer.seed if config.data.seed is None else config.data.seed
        state = cls(PromptSampler(rows, config.data.shuffle, seed), config.algorithm.kl_ctrl.kl_coef)
        if saved:
            state.sampler.restore(saved["sampler"])
            state.step, state.best_step, state.best_value = saved["step"], saved["best_step"], saved["best_value"]
            if config.algorithm.kl_ctrl.type == "adaptive":
                state.kl_coef = saved["kl_coef"]
        return state

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"sampler": self.sampler.state()}
