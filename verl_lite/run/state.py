"""All that the driver must remember between steps. Learning rates follow from the step."""

from dataclasses import dataclass, field
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.curriculum import Curriculum
from verl_lite.data.mix import MixSampler
from verl_lite.data.prompt_queue import PromptQueue
from verl_lite.data.prompts import PromptSet
from verl_lite.data.sampler import PromptSampler


@dataclass
class TrainState:
    """`step` counts finished steps. A step is saved before it is validated, so its validation may still be pending.

    `found_inputs` are the names that the estimator or the loss reads, and that have been seen to exist.
    """

    prompts: PromptQueue
    kl_coef: float
    step: int = 0
    best_step: int | None = None
    best_value: float | None = None
    earlier_best_steps: list[int] = field(default_factory=list)
    validation_pending: bool = False
    is_last: bool = False
    found_inputs: list[str] = field(default_factory=list)

    @classmethod
    def start(cls, config: Config, prompts: PromptSet, saved: dict[str, Any] | None = None) -> "TrainState":
        sampler: PromptSampler
        if config.data.sampler.class_path and not config.trainer.val_only:
            sampler = Curriculum(config.data, prompts, config.data_seed)
        elif config.data.sources:
            sampler = MixSampler(config.data, prompts.rows_of, config.data_seed)
        else:
            sampler = PromptSampler(len(prompts), config.data.shuffle, config.data_seed)
        epochs = None if config.trainer.total_training_steps else config.trainer.total_epochs
        state = cls(PromptQueue(sampler, epochs), config.algorithm.kl_ctrl.kl_coef)
        if saved:
            state._restore(saved, config)
        return state

    def _restore(self, saved: dict[str, Any], config: Config) -> None:
        self.prompts.restore(saved)
        self.step = saved["step"]
        self.best_step = saved["best_step"]
        self.best_value = saved["best_value"]
        self.earlier_best_steps = saved.get("earlier_best_steps", [])
        self.found_inputs = saved.get("found_inputs", [])
        validates = config.has_val_rows and (config.trainer.test_freq > 0 or config.sft.enable)
        self.validation_pending = validates and saved.get("validation_pending", False)
        if config.algorithm.kl_ctrl.type == "adaptive":
            self.kl_coef = saved["kl_coef"]

    def forget_best(self) -> None:
        """The next validation starts a new contest. The checkpoint that won the last one is still never pruned."""
        if self.best_step is not None:
            self.earlier_best_steps.append(self.best_step)
        self.best_step = None
        self.best_value = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prompts"} | self.prompts.state()
