"""PPO's value model."""

from torch import Tensor

from verl_lite.algorithms.advantage_columns import advantage_columns
from verl_lite.algorithms.advantages import AdvantageInputs, estimate_advantages, token_rewards
from verl_lite.algorithms.losses import value_loss
from verl_lite.algorithms.moments import Moments
from verl_lite.batch import Batch
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.devices.collectives import gather_over_ranks
from verl_lite.engine.engine import Tensors
from verl_lite.engine.heads import ValueHead
from verl_lite.workers.role import TrainedRole, phase, row_sums


class Critic(TrainedRole):
    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        critic = config.critic
        self.engine = self.build_engine(
            head=ValueHead,
            source=critic.model,
            fsdp=critic.fsdp,
            optim=critic.optim,
            recompute=critic.model.enable_gradient_checkpointing,
            compile=self.is_on(critic.use_torch_compile, critic.fsdp.use_torch_compile),
            sequence_parallel=self.passes["critic"].sequence_parallel,
            expert_parallel=critic.expert_parallel_size,
        )

    @phase
    def compute_values(self, batch: Batch) -> Batch:
        return self.engine.forward(batch, self.passes["values"])

    @phase
    def estimate_advantages(self, batch: Batch, kl_coef: float) -> Batch:
        """GAE on this rank's rows, which are whole episodes. Whitening and the metrics cover all ranks' rows."""
        mask = batch["loss_mask"]
        values = batch["values"].where(mask)
        kl = batch["kl"].where(mask) if "kl" in batch else None
        rewards = token_rewards(batch["score"], values.lengths, kl, kl_coef)
        inputs = AdvantageInputs(
            scores=rewards.row_sums(),
            lengths=values.lengths,
            group=batch["group"],
            make_token_rewards=lambda: rewards,
            values=values,
            over_ranks=self._merge_over_ranks,
        )
        return advantage_columns(inputs, *estimate_advantages(inputs, self.config.algorithm), batch)

    @phase
    def update(self, batch: Batch, lr: float) -> Batch:
        return self.engine.train_step(batch, self.passes["critic"], self._loss, lr)

    def _merge_over_ranks(self, moments: Moments) -> Moments:
        by_rank = gather_over_ranks(moments)
        replicas = self.passes["critic"].sequence_parallel  # So many neighbouring ranks hold the same rows.
        return Moments.merge([Moments(*numbers) for numbers in by_rank[::replicas]])

    def _loss(self, outputs: Tensors, columns: Tensors) -> tuple[Tensor, Tensors]:
        clip_range = self.config.critic.cliprange_value
        terms, diagnostics = value_loss(outputs["values"], columns["values"], columns["returns"], clip_range)
        terms = terms * columns["loss_weight"][columns["row"]]
        return (terms * columns["loss_mask"]).sum(), row_sums({"vf_loss": terms} | diagnostics, columns)
