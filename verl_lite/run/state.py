"""All that the driver must remember between steps. Learning rates follow from the step."""

from dataclasses import dataclass, field
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.prompts import PromptSet
from verl_lite.data.sampler import PromptSampler
from verl_lite.data_hooks.curriculum import Curriculum
from verl_lite.run.prompt_queue import PromptQueue


@dataclass
class TrainState:
    """`step` counts finished steps. A step is saved before it is validated, so its validation may still be pending."""

    prompts: PromptQueue
    kl_coef: float
    step: int = 0
    best_step: int | None = None
    best_value: float | None = None
    earlier_best_steps: list[int] = field(default_factory=list)
    validation_pending: bool = False

    @classmethod
    def start(cls, config: Config, prompts: PromptSet, saved: dict[str, Any] | None = None) -> "TrainState":
        data, seed = config.data, config.data_seed
        is_chosen = data.sampler.class_path and not config.trainer.val_only
        sampler = Curriculum(data, prompts, seed) if is_chosen else PromptSampler(len(prompts), data.shuffle, seed)
        state = cls(PromptQueue(sampler), config.algorithm.kl_ctrl.kl_coef)
        if saved:
            state.prompts.restore(saved)
            state.step, state.best_step, state.best_value = saved["step"], saved["best_step"], saved["best_value"]
            state.earlier_best_steps = saved.get("earlier_best_steps", [])
            validates = bool(config.data.val_files) and config.trainer.test_freq > 0
            state.validation_pending = validates and saved.get("validation_pending", False)
            if config.algorithm.kl_ctrl.type == "adaptive":
                state.kl_coef = saved["kl_coef"]
        return state

    def forget_best(self) -> None:
        """The next validation starts a new contest. The checkpoint that won the last one is still never pruned."""
        self.earlier_best_steps += [] if self.best_step is None else [self.best_step]
        self.best_step = self.best_value = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prompts"} | self.prompts.state()
