"""The policy that is trained."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from verl_lite.algorithms.distillation import distillation_terms
from verl_lite.algorithms.kl import kl_estimate
from verl_lite.algorithms.losses import PolicyInputs, TokenLoss
from verl_lite.batch import Batch
from verl_lite.checksums import checksum_of
from verl_lite.config.plan import PassPlan, Plan
from verl_lite.config.roles import ActorConfig
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, register
from verl_lite.engine.engine import Tensors
from verl_lite.engine.experts import load_metrics
from verl_lite.engine.export import BUFFERS, DESCRIPTION, copy_processor, export_model
from verl_lite.engine.flops import FlopCounter, peak_flops
from verl_lite.engine.heads import PolicyHead
from verl_lite.engine.multimodal import is_multimodal
from verl_lite.engine.sharding import mean_over_ranks
from verl_lite.engine.weights import persistent_buffers
from verl_lite.registry import needs_of
from verl_lite.workers.process import prepare_process
from verl_lite.workers.role import TrainedRole, phase, row_sums

PolicyLoss = Callable[[PolicyInputs, ActorConfig], TokenLoss]
ROW_INPUT = "input:"  # A column that the loss asked for has this before its name.


@dataclass(frozen=True)
class UpdateOptions:
    """Without old log-probs, the update's own serve. With `returns_log_probs`, it gives them and the entropy back."""

    has_old_log_probs: bool
    has_importance_weights: bool
    returns_log_probs: bool


class Actor(TrainedRole):
    """It is built first, so it also prepares the process."""

    def __init__(self, config: Config, plan: Plan, policy_loss: PolicyLoss) -> None:
        super().__init__(config, plan)
        model, self._settings = config.actor_rollout_ref.model, config.actor_rollout_ref.actor
        prepare_process(model)
        self._policy_loss = partial(policy_loss, **self._settings.policy_loss.loss_kwargs)
        self._entropy_has_a_gradient = bool(self._settings.entropy_coeff) or "entropy" in needs_of(policy_loss)
        self._temperature = config.actor_rollout_ref.rollout.log_prob_temperature
        self.engine = self.build_engine(
            head=PolicyHead,
            source=model,
            fsdp=self._settings.fsdp_config,
            optim=self._settings.optim,
            recompute=model.enable_gradient_checkpointing,
            compile=self.is_on(self._settings.use_torch_compile, self._settings.fsdp_config.use_torch_compile),
            sequence_parallel=self.passes["actor"].sequence_parallel,
        )
        self._flops, self._peak_flops = FlopCounter(self.engine.head.model), peak_flops(self.device, self.dtype)

    @phase
    def compute_log_prob(self, batch: Batch) -> Batch:
        return self.engine.forward(batch, self.passes["log_prob"], temperature=self._temperature, entropy="value")

    @register(Dispatch.DATA_PARALLEL, slow=True)
    def score_trial(self, batch: Batch) -> Batch:
        """The log-probs of the rollout's trial samples, which were drawn at a temperature of 1."""
        return self.engine.forward(batch, PassPlan(max_rows=max(1, len(batch))))

    @phase
    def update(self, batch: Batch, lr: float, options: UpdateOptions) -> Batch:
        entropy = "gradient" if self._entropy_has_a_gradient else "value" if options.returns_log_probs else "none"
        plan, loss, routers = self.passes["actor"], partial(self._loss, options), self.engine.head.routers
        head_options: dict[str, Any] = {"temperature": self._temperature, "entropy": entropy}
        if routers and self._settings.router_aux_loss_coef:
            # A pass of its own counts the loads over the whole mini-batch, however that is split.
            self.engine.forward(batch, plan)
            head_options["expert_loads"] = routers.take_loads()
        result = self.engine.train_step(batch, plan, loss, lr, options.returns_log_probs, **head_options)
        at_peak = self._flops.of_update(batch) / plan.sequence_parallel / self._peak_flops
        found = {"seconds_at_peak": mean_over_ranks(at_peak)} | (load_metrics(routers.take_loads()) if routers else {})
        return Batch(result.columns, result.meta | found)

    @register(Dispatch.RANK_ZERO, slow=True)
    def save_description(self, folder: Path) -> dict[Path, str]:
        """What an export needs besides the tokenizer and the shards, and the export itself if it is asked for.

        Returns the checksums of the description's files, which this node still has in its page cache.
        """
        model, description = self.engine.head.model, folder / DESCRIPTION
        model.config.save_pretrained(description)
        model.generation_config.to_json_file(description / "generation_config.json")
        if is_multimodal(model.config):
            copy_processor(self.config.actor_rollout_ref.model, description)
        if buffers := persistent_buffers(model):
            (folder / BUFFERS).write_bytes(save({name: buffer.cpu().contiguous() for name, buffer in buffers.items()}))
        if self.engine.adapter:
            self.engine.adapter.active_peft_config.save_pretrained(str(description))
        if "hf_model" in self._settings.checkpoint.save_contents:
            export_model(folder, description, self.config.actor_rollout_ref.model, merge_adapter=False)
        return {path: checksum_of(path) for path in description.iterdir() if path.is_file()}

    def _loss(self, options: UpdateOptions, outputs: Tensors, columns: Tensors) -> tuple[Tensor, Tensors]:
        settings, log_probs, row = self._settings, outputs["log_probs"], columns["row"]
        old_log_probs = columns["old_log_probs"] if options.has_old_log_probs else log_probs.detach()
        mask = columns["loss_mask"].to(log_probs.dtype)
        named = columns | outputs | {"old_log_probs": old_log_probs}
        named |= {name.removeprefix(ROW_INPUT): one[row] for name, one in columns.items() if name.startswith(ROW_INPUT)}
        inputs = PolicyInputs(log_probs, old_log_probs, columns["advantages"], mask, row, len(columns["prefix"]), named)
        policy_terms, diagnostics = self._policy_loss(inputs, settings)
        if options.has_importance_weights:
            policy_terms = policy_terms * columns["importance_weights"]
        terms = {"pg_loss": policy_terms * columns["policy_weight"][row]}
        total, weight = terms["pg_loss"], columns["loss_weight"][row]
        if settings.entropy_coeff:
            total = total - settings.entropy_coeff * outputs["entropy"] * weight
        if settings.use_kl_loss:
            terms["kl_loss"] = kl_estimate(log_probs, columns["ref_log_probs"], settings.kl_loss_type) * weight
            total = total + settings.kl_loss_coef * terms["kl_loss"]
        if (distillation := self.config.distillation).enabled:
            term, diagnostics["distillation/kl"] = distillation_terms(inputs, loss := distillation.distillation_loss)
            if options.has_importance_weights and loss.use_policy_gradient:
                term = term * columns["importance_weights"]
            term = terms["distillation/loss"] = term * weight
            total = term if distillation.is_alone else total + loss.distillation_loss_coef * term
        if "router_aux_loss" in outputs:
            terms["router_aux_loss"] = outputs["router_aux_loss"] * weight
            total = total + settings.router_aux_loss_coef * terms["router_aux_loss"]
        return (total * mask).sum(), row_sums(terms | {"ppo_kl": -inputs.log_ratio} | diagnostics, columns)
