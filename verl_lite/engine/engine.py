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

from verl_lite.batch import Batch, Ragged
from verl_lite.batch.partition import Rows, micro_batches, pad_to_count, padded_micro_batches
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import FsdpConfig, ModelConfig, OptimConfig, PretrainedConfig
from verl_lite.engine import lora, sharding, state
from verl_lite.engine.experts import Routers, routers_of
from verl_lite.engine.heads import Head, PolicyHead
from verl_lite.engine.layers import LayerRunner, layers_of
from verl_lite.engine.loading import load_model_config, open_model, quantization_of
from verl_lite.engine.multimodal import without_towers
from verl_lite.engine.parity import build_on_fastest_path
from verl_lite.engine.trials import try_compiled_layers, try_fused_logits

Tensors = dict[str, Tensor]
# (the head's outputs, the micro-batch's columns and each token's `row`) -> (loss, statistics for each row)
LossFunction = Callable[[Tensors, Tensors], tuple[Tensor, Tensors]]
KEPT = ("log_probs", "entropy")  # Any other output would hide the statistic of its name.
_ONE_TOKEN = Ragged.from_rows([[0]], np.int32)
# A rank with too few rows runs this with a loss of zero, to take part in the others' collectives.
FILLER = Batch({"prefix": np.zeros(1, np.int64), "prompt_ids": _ONE_TOKEN, "response_ids": _ONE_TOKEN})


@dataclass(frozen=True)
class EngineSpec:
    """An engine with no `optim` is frozen, and keeps its weights in the compute precision.

    One that never `updates` can load a checkpoint's weights, and builds no optimizer.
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


class Engine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.adapter: Any = None
        self.head, self.why_not_packed = build_on_fastest_path(
            self._build_head, spec.device, spec.dtype, spec.use_triton
        )
        self.layers = LayerRunner(self.head.model, spec.recompute)
        if spec.head is PolicyHead and spec.optim and (routers := routers_of(self.head.model)):
            self.head.routers = Routers(routers, spec.device)
        if self.head.reads_hidden_states and spec.use_triton:
            try_fused_logits(self.head, spec.device, spec.dtype)
        if self.head.packs and spec.compile:
            try_compiled_layers(self.head, self.layers, spec.device, spec.sequence_parallel, spec.optim is not None)
        sharding.free_gathered_weights(self.head)
        self.trained = {name: weight for name, weight in self.head.model.named_parameters() if weight.requires_grad}
        self._optimizer: torch.optim.AdamW | None = None
        if (optim := spec.optim) and spec.updates:
            weights = self.trained.values()
            self._optimizer = torch.optim.AdamW(weights, betas=optim.betas, weight_decay=optim.weight_decay, fused=True)
        self._move(torch.device("cpu"), optimizer=False)

    def _build_head(self) -> Head:
        spec, self.adapter = self.spec, None
        torch.manual_seed(spec.seed)  # A value head or an adapter must start the same on every rank.
        config = load_model_config(spec.source, **spec.head.config_values)
        with sharding.only_my_rows(spec.fsdp, bool(quantization_of(spec.source))):
            model = without_towers(open_model(spec.head.auto_class, spec.source, config, spec.head.new_weights))
        model.requires_grad_(spec.optim is not None)
        if isinstance(spec.source, ModelConfig) and spec.source.uses_lora:
            self.adapter = lora.add_adapter(model, spec.source)
        head, stored = spec.head(model), torch.float32 if spec.optim else spec.dtype
        sharding.shard(head, layers_of(model), spec.fsdp, spec.device, stored, spec.dtype)
        return head

    @torch.no_grad()
    def forward(self, batch: Batch, plan: PassPlan, **options: Any) -> Batch:
        """The head's outputs for this rank's rows. Every rank must call it together."""
        done: list[tuple[Rows, Tensors]] = []
        with self._on_device(optimizer=False):
            for rows in self._micro_batches(batch, plan):
                micro = batch.take(rows) if rows else FILLER
                done.append((rows, self.head(self.head.prepare(micro, plan, self.spec.device), **options)))
        return _collect(batch, done, per_token=self.head.per_token)

    def train_step(
        self, batch: Batch, plan: PassPlan, loss_fn: LossFunction, lr: float, keep_outputs: bool = False, **options: Any
    ) -> Batch:
        """One optimizer update on the sum of all ranks' losses, unless its gradient is not finite."""
        statistics: list[tuple[Rows, Tensors]] = []
        kept: list[tuple[Rows, Tensors]] = []
        with self._on_device(optimizer=True):
            cut = self._micro_batches(batch, plan)
            for number, rows in enumerate(cut, 1):
                sharding.reduce_gradients(self.head, number == len(cut) or not sharding.keeps_gathered(self.spec.fsdp))
                micro = batch.take(rows) if rows else FILLER
                outputs = self.head(self.head.prepare(micro, plan, self.spec.device), **options)
                if rows:
                    loss, per_row = loss_fn(outputs, _as_tensors(micro, self.spec.device))
                    statistics.append((rows, per_row))
                else:
                    loss = torch.stack([output.sum() for output in outputs.values()]).sum() * 0
                (loss * sharding.world_size()).backward()  # FSDP averages over the ranks.
                if keep_outputs:
                    kept.append((rows, {name: one.detach() for name, one in outputs.items() if name in KEPT}))
            sharding.free_gathered_weights(self.head)
            grad_norm = self._apply_gradients(lr)
        columns = _collect(batch, statistics, per_token=False).columns | _collect(batch, kept, per_token=True).columns
        return Batch(columns, {"grad_norm": grad_norm})

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors in the compute precision, one at a time. Every rank must read them all."""
        with self._on_device(optimizer=False):
            yield from lora.merged_weights(self.head.model, self.spec.dtype)

    def allocate_optimizer(self) -> None:
        with self._on_device(optimizer=True):
            pass

    def save(self, folder: Path) -> dict[Path, str]:
        """Returns the checksums of this rank's files."""
        assert self._optimizer is not None
        with self._on_device(optimizer=True):
            checksums = state.save(self.trained, self._optimizer, folder)
        return checksums

    def load(self, folder: Path) -> None:
        with self._on_device(optimizer=True):
            state.load(self.trained, self._optimizer, folder)

    def _micro_batches(self, batch: Batch, plan: PassPlan) -> list[Rows]:
        split = padded_micro_batches if self.head.layout == "padded" else micro_batches
        cut = split(batch, *self.head.limits(batch, plan))
        return pad_to_count(cut, int(sharding.largest_over_ranks(len(cut))))

    def _apply_gradients(self, lr: float) -> float:
        assert self._optimizer is not None and self.spec.optim is not None
        norm = sharding.clip_gradients(list(self.trained.values()), self.spec.optim.clip_grad)
        if math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    @contextmanager
    def _on_device(self, optimizer: bool) -> Iterator[None]:
        self._move(self.spec.device, optimizer)
        if optimizer and self._optimizer:
            state.allocate_moments(self._optimizer)
        yield
        sharding.free_gathered_weights(self.head)
        self._move(torch.device("cpu"), optimizer)

    def _move(self, device: torch.device, optimizer: bool) -> None:
        """Move what the config offloads."""
        if self.spec.fsdp.param_offload:
            self.head.to(device)
        if optimizer and self._optimizer and self.spec.fsdp.optimizer_offload:
            for moments in self._optimizer.state.values():
                moments.update({name: moments[name].to(device) for name in state.MOMENTS})


def _as_tensors(micro: Batch, device: torch.device) -> Tensors:
    arrays = {name: column.values if isinstance(column, Ragged) else column for name, column in micro.columns.items()}
    arrays["row"] = np.repeat(np.arange(len(micro)), micro["response_ids"].lengths)
    # torch.tensor copies. The arrays may lie in Ray's shared memory, which must not be written.
    return {name: torch.tensor(array).to(device, non_blocking=True) for name, array in arrays.items()}


def _collect(batch: Batch, done: list[tuple[Rows, Tensors]], per_token: bool) -> Batch:
    """The results in the batch's order. They leave the device here, once, after the last micro-batch."""
    done = [(rows, tensors) for rows, tensors in done if rows]
    if not done:
        return Batch({})
    order = [row for rows, _ in done for row in rows]
    columns: dict[str, Any] = {name: torch.cat([part[name] for _, part in done]).cpu().numpy() for name in done[0][1]}
    if per_token:
        lengths = batch["response_ids"].lengths[order]
        columns = {name: Ragged.from_lengths(values, lengths) for name, values in columns.items()}
    return Batch(columns).take(np.argsort(order))
