"""The models that are only read: the reference policy, teachers and the reward model."""

from contextlib import nullcontext

import torch

from verl_lite.algorithms.kl import kl_estimate
from verl_lite.batch import Batch
from verl_lite.config.distillation import TOP_K
from verl_lite.config.plan import Plan
from verl_lite.config.roles import ModelConfig
from verl_lite.config.schema import Config
from verl_lite.controller import WorkerDict
from verl_lite.engine.engine import Engine
from verl_lite.engine.heads import ClassifierHead, PolicyHead
from verl_lite.models.lora import adapter_off
from verl_lite.workers.records import with_records
from verl_lite.workers.role import ModelRole, phase


class Reference(ModelRole):
    """With LoRA, the reference is the actor with its adapter off, unless it has a model of its own."""

    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        roles = config.actor_rollout_ref
        if roles.reference_is_the_actor:
            self.engine = WorkerDict.current()["actor"].engine
        else:
            self.engine = _frozen_policy(self, roles.own_reference or roles.model, "ref")

    @phase
    def compute_log_prob(self, batch: Batch) -> Batch:
        """The column `ref_log_probs`. For a KL penalty in the reward, also each token's `kl` and their `kl_sum`."""
        temperature = self.config.actor_rollout_ref.rollout.log_prob_temperature
        with adapter_off(self.engine.head) if self.engine.adapter else nullcontext():
            outputs = self.engine.forward(_readable(batch, self.engine), self.passes["ref"], temperature=temperature)
        if not len(batch):
            return outputs
        result = Batch({"ref_log_probs": outputs["log_probs"]})
        if "old_log_probs" not in batch:
            return result
        old_log_probs = torch.tensor(batch["old_log_probs"].values)
        ref_log_probs = torch.tensor(outputs["log_probs"].values)
        mask = batch["loss_mask"]
        kl = mask.like(kl_estimate(old_log_probs, ref_log_probs, self.config.algorithm.kl_penalty).numpy())
        return result.with_columns(kl=kl, kl_sum=kl.where(mask).row_sums())


class Teachers(ModelRole):
    """As in verl, a teacher's temperature is 1 whatever the rollout's is."""

    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        self._engines = {name: _frozen_policy(self, one, "teacher") for name, one in config.teacher_sources.items()}
        self.engine = max(self._engines.values(), key=lambda engine: bool(engine.why_not_packed))  # For `describe`.
        loss = config.distillation.distillation_loss
        sizes = [one.head.config.vocab_size for one in (WorkerDict.current()["actor"].engine, *self._engines.values())]
        self._top = (loss.topk, min(sizes)) if loss.loss_mode == TOP_K else None

    @phase
    def compute_log_prob(self, batch: Batch, name: str) -> Batch:
        """The log-probs of the sampled tokens, or for `forward_kl_topk` those of the teacher's own `top_ids`."""
        engine = self._engines[name]
        return engine.forward(_readable(batch, engine), self.passes["teacher"], top=self._top)


def _frozen_policy(role: ModelRole, source: ModelConfig, pass_name: str) -> Engine:
    settings = role.config.actor_rollout_ref.ref
    return role.build_engine(
        head=PolicyHead,
        source=source,
        fsdp=settings.fsdp_config,
        compile=role.is_on(settings.use_torch_compile, settings.fsdp_config.use_torch_compile),
        sequence_parallel=role.passes[pass_name].sequence_parallel,
        expert_parallel=settings.expert_parallel_size,
    )


def _readable(batch: Batch, engine: Engine) -> Batch:
    """Models pad their vocabularies differently, and the policy may have sampled a padding row that this one lacks."""
    batch = with_records(batch)
    last_id = engine.head.config.vocab_size - 1
    with_ids = [name for name in ("response_ids", "kept_ids") if name in batch]
    return batch.with_columns(**{name: batch[name].like(batch[name].values.clip(max=last_id)) for name in with_ids})


class RewardModel(ModelRole):
    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        settings = config.reward.reward_model
        self.engine = self.build_engine(
            head=ClassifierHead,
            source=settings.source,
            fsdp=settings.fsdp,
            expert_parallel=settings.expert_parallel_size,
        )

    @phase
    def classify(self, batch: Batch) -> Batch:
        return self.engine.forward(batch, self.passes["reward_model"])
