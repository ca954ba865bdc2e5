"""The engine behind actor, critic, reference and reward model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.linear import linear_layers
from verl_lite.batch import Batch, Ragged
from verl_lite.batch.partition import Rows, micro_batches, pad_to_count, padded_micro_batches
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import FsdpConfig, OptimConfig, PretrainedConfig, Towers
from verl_lite.data.processor import Processor
from verl_lite.devices.collectives import largest_over_ranks, world_size
from verl_lite.devices.cpu_products import speed_up_linear_layers
from verl_lite.devices.meshes import meshes
from verl_lite.engine import sharding
from verl_lite.engine.expert_parallel import ExpertParallel
from verl_lite.engine.experts import Routers, routers_of
from verl_lite.engine.heads import Head, PolicyHead
from verl_lite.engine.layer_runner import LayerRunner
from verl_lite.engine.offload import OffloadedAdamW, OffloadedWeights
from verl_lite.engine.parity import build_on_fastest_path
from verl_lite.engine.picture_parity import check_pictures
from verl_lite.engine.replay import Replay
from verl_lite.engine.trials import try_compiled_layers, try_fused_logits
from verl_lite.models import lora, sharded_state
from verl_lite.models.layers import expert_stacks, layers_of
from verl_lite.models.loading import load_model_config, open_model, quantization_of
from verl_lite.models.trainable import choose_trained_weights
from verl_lite.models.vision import Vision

Tensors = dict[str, Tensor]
# (the head's outputs, the micro-batch's columns and each token's `row`) -> (loss, statistics for each row)
LossFunction = Callable[[Tensors, Tensors], tuple[Tensor, Tensors]]
# Each micro-batch's rows, and its results.
Results = list[tuple[Rows, Tensors]]
# What `train_step` returns of the head's outputs. Any other output would hide the statistic of the same name.
KEPT_OUTPUTS = ("log_probs", "entropy")
_ONE_TOKEN = Ragged.from_rows([[0]], np.int32)
# A rank with too few rows runs this with a loss of zero, to take part in the others' collectives.
FILLER = Batch({"prefix": np.zeros(1, np.int64), "prompt_ids": _ONE_TOKEN, "response_ids": _ONE_TOKEN})


@dataclass(frozen=True)
class EngineSpec:
    """What an `Engine` is built from. `dtype` is the compute precision.

    An engine with no `optim` is frozen, and keeps its weights in the compute precision.
    An engine that never `updates` can load a checkpoint's weights, and builds no optimizer.
    """

    head: type[Head]
    source: PretrainedConfig
    device: torch.device
    dtype: torch.dtype
    fsdp: FsdpConfig = FsdpConfig()  # noqa: RUF009 (it is frozen)
    optim: OptimConfig | None = None
    updates: bool = True
    recompute: bool = False
    seed: int = 0
    use_triton: bool = False
    compile: bool = False
    sequence_parallel: int = 1
    expert_parallel: int = 1
    replays_routing: bool = False
    towers: Towers = "removed"
    processor: Processor | None = None  # An engine that keeps its towers needs one.


class Engine:
    """One rank's part of a model under FSDP2, with its optimizer. The engine cuts a batch into micro-batches itself.

    Every rank must build its engine and call each method together, as all of them run collectives.

        engine = Engine(EngineSpec(PolicyHead, source, device, torch.bfloat16, optim=OptimConfig()))
        log_probs = engine.forward(batch, plan)["log_probs"]
        grad_norm = engine.train_step(batch, plan, loss_fn, lr=1e-6).meta["grad_norm"]
    """

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.adapter: Any = None  # peft's wrapper around the model, with LoRA.
        self.experts: ExpertParallel | None = None
        self.head, self.why_not_packed = build_on_fastest_path(
            self._build_head, spec.device, spec.dtype, spec.use_triton
        )
        if self.head.vision:
            check_pictures(self.head, spec.device, spec.dtype)
        self.layers = LayerRunner(self.head.model, spec.recompute)
        if spec.head is PolicyHead and spec.optim:
            self._watch_routers()
        self._try_fast_paths()
        self.trained = {name: weight for name, weight in self.head.model.named_parameters() if weight.requires_grad}

        # With `offload_policy`, FSDP keeps the weights and the moments on the host already.
        may_offload = spec.device.type == "cuda" and not spec.fsdp.offload_policy
        self._optimizer: torch.optim.AdamW | None = None
        if spec.optim and spec.updates:
            self._optimizer = self._build_optimizer(spec.optim, offloads=may_offload and spec.fsdp.optimizer_offload)
        self._offloaded: OffloadedWeights | None = None
        if may_offload and spec.fsdp.param_offload:
            self._offloaded = OffloadedWeights(self.head.parameters())
        self._holds_weights = False

    @torch.no_grad()
    def forward(self, batch: Batch, plan: PassPlan, **options: Any) -> Batch:
        """The head's outputs for this rank's rows. `options` go to the head's `forward`."""
        results: Results = []
        with self._on_device():
            for rows in self._micro_batches(batch, plan):
                micro_batch = batch.take(rows) if rows else FILLER
                results.append((rows, self._run_head(micro_batch, plan, options)))
        return _collect(batch, results, per_token=self.head.per_token)

    def train_step(
        self, batch: Batch, plan: PassPlan, loss_fn: LossFunction, lr: float, keep_outputs: bool = False, **options: Any
    ) -> Batch:
        """One optimizer update on the sum of all ranks' losses, unless its gradient is not finite.

        Returns the loss function's statistics for each row and, with `keep_outputs`, the head's `KEPT_OUTPUTS`.
        """
        statistics: Results = []
        kept_outputs: Results = []
        reduces_only_once = sharding.keeps_gathered(self.spec.fsdp)
        with self._on_device(changes_weights=True):
            row_lists = self._micro_batches(batch, plan)
            for index, rows in enumerate(row_lists):
                is_last = index == len(row_lists) - 1
                sharding.set_gradient_sync(self.head, is_last or not reduces_only_once)
                micro_batch = batch.take(rows) if rows else FILLER
                outputs = self._run_head(micro_batch, plan, options)
                if rows:
                    loss, row_statistics = loss_fn(outputs, _as_tensors(micro_batch, self.spec.device))
                    statistics.append((rows, row_statistics))
                else:
                    loss = _zero_loss(outputs)
                (loss * world_size()).backward()  # FSDP averages over the ranks.
                if keep_outputs:
                    kept = {name: output.detach() for name, output in outputs.items() if name in KEPT_OUTPUTS}
                    kept_outputs.append((rows, kept))
            sharding.free_gathered_weights(self.head)
            grad_norm = self._apply_gradients(lr)
        per_row = _collect(batch, statistics, per_token=False)
        per_token = _collect(batch, kept_outputs, per_token=True)
        return Batch(per_row.columns | per_token.columns, {"grad_norm": grad_norm})

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors in the compute precision, one at a time. Every rank must read them all."""
        # A weight that is not sharded may be handed out as it is, and offload then empties its storage.
        may_be_emptied = self._offloaded is not None and self.spec.fsdp.shards(world_size()) == 1
        with self._on_device():
            for name, weight in lora.merged_weights(self.head.model, self.spec.dtype, self.spec.device):
                yield name, weight.clone() if may_be_emptied else weight

    def hold_weights(self, wanted: bool) -> None:
        """While `wanted`, offloaded weights stay on the device between calls, such as between mini-batches."""
        self._holds_weights = wanted
        if self._offloaded and not wanted:
            self._offloaded.to_host()

    def save(self, folder: Path) -> dict[Path, str]:
        """Returns the checksums of this rank's files."""
        assert self._optimizer is not None
        with self._on_device():
            checksums = sharded_state.save(self.trained, self._optimizer, folder)
        return checksums

    def load(self, folder: Path) -> None:
        with self._on_device(changes_weights=True):
            sharded_state.load(self.trained, self._optimizer, folder)

    def _build_head(self) -> Head:
        spec = self.spec
        # What an earlier attempt left would keep that whole model in memory.
        self.adapter = None
        self.experts = None
        torch.manual_seed(spec.seed)  # A value head or an adapter must start the same on every rank.
        config = load_model_config(spec.source, **spec.head.config_values)
        with sharding.only_my_rows(spec.fsdp, bool(quantization_of(spec.source)), spec.expert_parallel):
            model = open_model(spec.head.auto_class, spec.source, config, spec.head.new_weights)
        self.adapter = choose_trained_weights(model, spec.source, spec.towers, trains=spec.optim is not None)
        # A linear layer with a `forward` of its own would make every layer compile anew.
        if spec.device.type == "cpu" and not spec.compile:
            speed_up_linear_layers(model)
        head = spec.head(model)
        if spec.processor:
            head.vision = Vision(model, spec.processor)
        if spec.expert_parallel > 1 and expert_stacks(model):
            mesh = meshes.experts(spec.device.type, spec.fsdp.shards(world_size()), spec.expert_parallel)
            self.experts = ExpertParallel(model, mesh)
        stored_dtype = torch.float32 if spec.optim else spec.dtype
        # The towers belong to the root, which every rank gathers however many pictures it has.
        sharding.shard(head, layers_of(model), spec.fsdp, spec.device, stored_dtype, spec.dtype, self.experts)
        return head

    def _watch_routers(self) -> None:
        routers = routers_of(self.head.model)
        if routers and self.spec.replays_routing:  # Its hook comes first, so that the loads are those replayed.
            self.head.replay = Replay.of(routers, self.spec.device)
        if routers:
            self.head.routers = Routers(routers, self.spec.device)
            self.layers.after_recomputing = self.head.routers.forget

    def _try_fast_paths(self) -> None:
        spec = self.spec
        if self.head.reads_hidden_states and spec.use_triton:
            try_fused_logits(self.head, spec.device, spec.dtype)
        # An exchange of tokens and a recurrence both have shapes that depend on the data.
        if self.head.packs and spec.compile and not (self.experts or linear_layers(self.head.model)):
            trains = spec.optim is not None
            try_compiled_layers(self.head, self.layers, spec.device, spec.sequence_parallel, trains)
        sharding.free_gathered_weights(self.head)

    def _build_optimizer(self, optim: OptimConfig, offloads: bool) -> torch.optim.AdamW:
        adamw_class = OffloadedAdamW if offloads else torch.optim.AdamW
        optimizer = adamw_class(self.trained.values(), betas=optim.betas, weight_decay=optim.weight_decay, fused=True)
        sharded_state.allocate_moments(optimizer)
        return optimizer

    def _micro_batches(self, batch: Batch, plan: PassPlan) -> list[Rows]:
        """The rows of each micro-batch. All ranks get equally many micro-batches, so some may have no rows."""
        max_rows, max_tokens = self.head.limits(batch, plan, self.spec.device)
        if self.head.layout == "padded":
            row_lists = padded_micro_batches(batch, max_rows, max_tokens)
        else:
            row_lists = micro_batches(self.head.with_rope_kinds(batch), max_rows, max_tokens, self.head.least_row_cost)
        count = int(largest_over_ranks(len(row_lists)))
        return pad_to_count(row_lists, count)

    def _run_head(self, micro_batch: Batch, plan: PassPlan, options: dict[str, Any]) -> Tensors:
        inputs = self.head.prepare(micro_batch, plan, self.spec.device)
        return self.head(inputs, **options)

    def _apply_gradients(self, lr: float) -> float:
        """Returns the gradient's norm before clipping."""
        assert self._optimizer is not None and self.spec.optim is not None
        if self.experts:
            self.experts.average_gradients()
        norm = sharding.clip_gradients(list(self.trained.values()), self.spec.optim.clip_grad)
        if math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    @contextmanager
    def _on_device(self, changes_weights: bool = False) -> Iterator[None]:
        """Offloaded weights are on the device in the block, and gathered weights are freed after it."""
        if self._offloaded:
            self._offloaded.to_device()
            if changes_weights:
                self._offloaded.note_change()
        yield
        sharding.free_gathered_weights(self.head)
        if self._offloaded and not self._holds_weights:
            self._offloaded.to_host()


def _zero_loss(outputs: Tensors) -> Tensor:
    """A zero that depends on every output, so that its backward pass runs the same collectives as a real loss's."""
    return torch.stack([output.sum() for output in outputs.values()]).sum() * 0


def _as_tensors(micro_batch: Batch, device: torch.device) -> Tensors:
    arrays = {}
    for name, column in micro_batch.columns.items():
        values = column.values if isinstance(column, Ragged) else column
        if values.dtype != object and name != "kept_ids":  # These are only for the head.
            arrays[name] = values
    arrays["row"] = np.repeat(np.arange(len(micro_batch)), micro_batch["response_ids"].lengths)
    # torch.tensor copies. The arrays may lie in Ray's shared memory, which must not be written.
    return {name: torch.tensor(array).to(device, non_blocking=True) for name, array in arrays.items()}


def _collect(batch: Batch, results: Results, per_token: bool) -> Batch:
    """Join the micro-batches' results in the batch's order. Results leave the device only here, once for all."""
    order = [row for rows, _ in results for row in rows]
    parts = [tensors for rows, tensors in results if rows]
    if not parts:
        return Batch({})
    columns: dict[str, Any] = {}
    for name in parts[0]:
        columns[name] = torch.cat([part[name] for part in parts]).cpu().numpy()
    if per_token:
        lengths = batch["response_ids"].lengths[order]
        columns = {name: Ragged.from_lengths(values, lengths) for name, values in columns.items()}
    return Batch(columns).take(np.argsort(order))
