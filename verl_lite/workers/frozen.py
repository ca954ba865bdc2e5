"""The models that are only read: the reference policy, teachers and the reward model."""

from contextlib import nullcontext

from verl_lite.batch import Batch
from verl_lite.config.distillation import TOP_K
from verl_lite.config.plan import Plan
from verl_lite.config.roles import ModelConfig
from verl_lite.config.schema import Config
from verl_lite.controller import WorkerDict
from verl_lite.engine.engine import Engine
from verl_lite.engine.heads import ClassifierHead, PolicyHead
from verl_lite.engine.lora import adapter_off
from verl_lite.workers.role import ModelRole, phase


class Reference(ModelRole):
    """With LoRA, this is the actor with its adapter off, unless it has a model of its own."""

    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        roles = config.actor_rollout_ref
        if roles.reference_is_the_actor:
            self.engine = WorkerDict.current()["actor"].engine
        else:
            self.engine = _frozen_policy(self, roles.own_reference or roles.model, "ref")

    @phase
    def compute_log_prob(self, batch: Batch) -> Batch:
        temperature = self.config.actor_rollout_ref.rollout.log_prob_temperature
        with adapter_off(self.engine.head) if self.engine.adapter else nullcontext():
            return self.engine.forward(_readable(batch, self.engine), self.passes["ref"], temperature=temperature)


class Teachers(ModelRole):
    """As in verl, their temperature is 1 whatever the rollout's is."""

    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        self._engines = {name: _frozen_policy(self, one, "teacher") for name, one in config.teacher_sources.items()}
        self.engine = max(self._engines.values(), key=lambda engine: bool(engine.why_not_packed))  # For `describe`.
        loss = config.distillation.distillation_loss
        sizes = [one.head.config.vocab_size for one in (WorkerDict.current()["actor"].engine, *self._engines.values())]
        self._top = (loss.topk, min(sizes)) if loss.loss_mode == TOP_K else None

    @phase
    def compute_log_prob(self, batch: Batch, name: str) -> Batch:
        """Of the sampled tokens, or for `forward_kl_topk` of the teacher's own `top_ids`."""
        return self._engines[name].forward(_readable(batch, self._engines[name]), self.passes["teacher"], top=self._top)


def _frozen_policy(role: ModelRole, source: ModelConfig, pass_name: str) -> Engine:
    settings = role.config.actor_rollout_ref.ref
    return role.build_engine(
        head=PolicyHead,
        source=source,
        fsdp=settings.fsdp_config,
        compile=role.is_on(settings.use_torch_compile, settings.fsdp_config.use_torch_compile),
        sequence_parallel=role.passes[pass_name].sequence_parallel,
    )


def _readable(batch: Batch, engine: Engine) -> Batch:
    """Models pad their vocabularies differently, and the policy may have sampled a padding row that this one lacks."""
    responses = batch["response_ids"]
    return batch.with_columns(response_ids=responses.like(responses.values.clip(max=engine.head.config.vocab_size - 1)))


class RewardModel(ModelRole):
    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        settings = config.reward.reward_model
        self.engine = self.build_engine(head=ClassifierHead, source=settings.source, fsdp=settings.fsdp)

    @phase
    def classify(self, batch: Batch) -> Batch:
        return self.engine.forward(batch, self.passes["reward_model"])
