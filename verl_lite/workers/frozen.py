"""The models that are only read: the reference policy and the reward model."""

from contextlib import nullcontext

from verl_lite.batch import Batch
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import WorkerDict
from verl_lite.engine.heads import ClassifierHead, PolicyHead
from verl_lite.engine.lora import adapter_off
from verl_lite.workers.role import ModelRole, phase


class Reference(ModelRole):
    """With LoRA, this is the actor with its adapter off."""

    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        model, settings = config.actor_rollout_ref.model, config.actor_rollout_ref.ref
        if model.uses_lora:
            self.engine = WorkerDict.current()["actor"].engine
        else:
            self.engine = self.build_engine(
                head=PolicyHead,
                source=model,
                fsdp=settings.fsdp_config,
                compile=self.is_on(settings.use_torch_compile, settings.fsdp_config.use_torch_compile),
                sequence_parallel=self.passes["ref"].sequence_parallel,
            )

    @phase
    def compute_log_prob(self, batch: Batch) -> Batch:
        temperature = self.config.actor_rollout_ref.rollout.log_prob_temperature
        with adapter_off(self.engine.head) if self.engine.adapter else nullcontext():
            return self.engine.forward(batch, self.passes["ref"], temperature=temperature)


class RewardModel(ModelRole):
    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        settings = config.reward.reward_model
        self.engine = self.build_engine(head=ClassifierHead, source=settings.source, fsdp=settings.fsdp)

    @phase
    def classify(self, batch: Batch) -> Batch:
        return self.engine.forward(batch, self.passes["reward_model"])
