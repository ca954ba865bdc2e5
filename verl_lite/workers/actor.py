"""The policy that is trained."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors.torch import save
from transformers.dynamic_module_utils import custom_object_save

from verl_lite.algorithms.advantage_columns import per_token
from verl_lite.algorithms.policy_statistics import row_statistics
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan, Plan
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, register
from verl_lite.devices.collectives import mean_over_ranks
from verl_lite.engine.experts import load_metrics
from verl_lite.engine.heads import PolicyHead
from verl_lite.models.census import Census, take_census
from verl_lite.models.export import BUFFERS, DESCRIPTION, WHOLE_MODEL, copy_processor, export_model
from verl_lite.models.flops import FlopCounter, peak_flops
from verl_lite.models.multimodal import is_multimodal
from verl_lite.models.weights import persistent_buffers
from verl_lite.registry import needs_of
from verl_lite.rollout.interface import LOG_PROBS
from verl_lite.utils.checksums import checksum_of
from verl_lite.workers.actor_loss import LOSS_INPUT, ActorLoss, PolicyLoss
from verl_lite.workers.records import with_records
from verl_lite.workers.role import TrainedRole, phase


class Actor(TrainedRole):
    """Where a batch has the rollout's log-probs, a pass or an update also returns `policy_statistics` for each row."""

    def __init__(self, config: Config, plan: Plan, policy_loss: PolicyLoss) -> None:
        super().__init__(config, plan)
        model = config.actor_rollout_ref.model
        self._settings = config.actor_rollout_ref.actor
        self._loss = ActorLoss(config, policy_loss)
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
            expert_parallel=self._settings.expert_parallel_size,
            replays_routing=self._settings.router_replay.mode == "R3",
        )
        self._flops = FlopCounter(self.engine.head.model)
        self._peak_flops = peak_flops(self.device, self.dtype)

    @phase
    def compute_log_prob(self, batch: Batch) -> Batch:
        batch = with_records(batch, routes=bool(self.engine.head.replay))
        outputs = self.engine.forward(batch, self.passes["log_prob"], temperature=self._temperature, entropy="value")
        return _with_policy_statistics(outputs, batch)

    @register(Dispatch.DATA_PARALLEL, slow=True)
    def score_trial(self, batch: Batch) -> Batch:
        """The log-probs of the rollout's trial samples, which were drawn at a temperature of 1."""
        return self.engine.forward(batch, PassPlan(max_rows=max(1, len(batch))))

    @register(slow=True)
    def census(self) -> Census:
        """The values of the weights as the rollout gets them."""
        return take_census(self.engine.named_weights())

    @phase
    def update(self, batch: Batch, lr: float) -> Batch:
        """One optimizer step. The result has each row's sums of the loss's terms and diagnostics."""
        plan = self.passes["actor"]
        replay = self.engine.head.replay
        batch = with_records(batch, routes=bool(replay))
        measures_policy = LOG_PROBS in batch
        head_options: dict[str, Any] = {"temperature": self._temperature, "entropy": "none"}
        if self._entropy_has_a_gradient:
            head_options["entropy"] = "gradient"
        elif measures_policy:
            head_options["entropy"] = "value"
        routers = self.engine.head.routers
        if routers:
            routers.start_counting()
        if routers and self._settings.router_aux_loss_coef:
            # A pass of its own counts the loads over the whole mini-batch, however that is split.
            self.engine.forward(batch, plan)
            head_options["expert_loads"] = routers.take_loads()

        result = self.engine.train_step(_for_each_token(batch), plan, self._loss, lr, measures_policy, **head_options)

        result = _with_policy_statistics(result, batch)
        per_row = {name: column for name, column in result.columns.items() if not isinstance(column, Ragged)}
        seconds_at_peak = self._flops.of_update(batch) / plan.sequence_parallel / self._peak_flops
        meta = result.meta | {"seconds_at_peak": mean_over_ranks(seconds_at_peak)}
        if routers:
            meta |= load_metrics(routers.take_loads())
        if replay:
            meta |= replay.take_metrics()
        return Batch(per_row, meta)

    @register(Dispatch.RANK_ZERO, slow=True)
    def save_description(self, folder: Path, taught_stop_tokens: tuple[int, ...]) -> dict[Path, str]:
        """What an export needs besides the tokenizer and the shards, and the export itself if it is asked for.

        Returns the checksums of the description's files, which this node still has in its page cache.
        """
        model = self.engine.head.model
        description = folder / DESCRIPTION
        model.config.save_pretrained(description)
        generation = deepcopy(model.generation_config)
        if taught_stop_tokens:
            generation.eos_token_id = list(taught_stop_tokens)
        generation.to_json_file(description / "generation_config.json")
        if model.is_remote_code():
            custom_object_save(model, description)
        if is_multimodal(model.config):
            copy_processor(self.config.actor_rollout_ref.model, description)
        buffers = persistent_buffers(model)
        if buffers:
            (folder / BUFFERS).write_bytes(save({name: buffer.cpu().contiguous() for name, buffer in buffers.items()}))
        if self.engine.adapter:
            self.engine.adapter.active_peft_config.save_pretrained(str(description))
        if "hf_model" in self._settings.checkpoint.save_contents:
            export_model(folder, description, self.config.actor_rollout_ref.model, merge_adapter=False)
        if self.config.sft.enable:
            export_model(folder, folder / WHOLE_MODEL, self.config.actor_rollout_ref.model)
        return {path: checksum_of(path) for path in description.iterdir() if path.is_file()}


def _for_each_token(batch: Batch) -> Batch:
    """The driver sends one number for a row where that is all there is, and a loss reads one for each token."""
    mask = batch["loss_mask"]
    columns = {"advantages": per_token(batch["advantages"], mask)}
    for name, column in batch.columns.items():
        if name.startswith(LOSS_INPUT) and not isinstance(column, Ragged):
            columns[name] = mask.spread(column)
    return batch.with_columns(**columns)


def _with_policy_statistics(outputs: Batch, batch: Batch) -> Batch:
    if LOG_PROBS not in batch or not len(batch):
        return outputs
    records = row_statistics(outputs["log_probs"], outputs["entropy"], batch[LOG_PROBS], batch["loss_mask"])
    return outputs.with_columns(policy_statistics=records)
