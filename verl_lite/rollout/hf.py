"""The built-in rollout, on the transformers model itself. It holds the weights; `scheduler` runs the requests."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.engine.attention import use_planned_attention, use_stock_attention
from verl_lite.engine.loading import empty_language_model
from verl_lite.engine.memory import GIB, free_and_total_bytes
from verl_lite.engine.weights import Weights, state_of
from verl_lite.rollout import cpu_linear
from verl_lite.rollout.interface import AccountedWeights, Completion, Request, generate
from verl_lite.rollout.pooled_decoder import PooledDecoder
from verl_lite.rollout.scheduler import Scheduler
from verl_lite.rollout.stock_decoder import StockDecoder
from verl_lite.rollout.trials import FastPaths, try_fast_paths

log = logging.getLogger("verl_lite")
DEFAULT_CPU_CACHE_GIB = 4
PLAIN = FastPaths()


class HfRollout:
    """It starts awake, with `weights` as that `version`. On one fp32 CPU rank, they are the actor's own tensors."""

    def __init__(
        self,
        source: PretrainedConfig,
        config: RolloutConfig,
        device: torch.device,
        context: int,
        weights: Weights,
        packs: bool = True,
        fast_paths: FastPaths = PLAIN,
        version: int = 0,
    ) -> None:
        """`packs` is false for a model that needs its own attention and cache."""
        self._config, self._device, self._context = config, device, context
        self._may_capture = fast_paths.capture is not None
        self._model: Any = empty_language_model(source)
        self._model.requires_grad_(False)
        self._free_weights()
        self._model.to(device)
        self._set_weights(weights, in_place=False)
        self.decoder: PooledDecoder | StockDecoder
        (use_planned_attention if packs else use_stock_attention)(self._model)
        with torch.inference_mode():
            self._rows = config.max_num_seqs
            if packs:
                self.decoder = PooledDecoder(self._model, device, self._model.dtype, self._rows, context)
            else:
                self.decoder = StockDecoder(self._model, context, config.max_num_batched_tokens)
                self._rows = max(1, min(self._rows, self._cache_bytes() // self.decoder.abilities.row_bytes))
            self._scheduler = Scheduler(self.decoder, self._rows, context, config.max_num_batched_tokens)
            self._scheduler.resume(self._capacity(), version)
            if isinstance(self.decoder, PooledDecoder):
                try_fast_paths(self.decoder, fast_paths, context, lambda requests: generate(self, requests))
        self.abort(list(self._scheduler.unfinished))  # A trial that failed leaves its requests behind.

    @property
    def unfinished(self) -> int:
        return len(self._scheduler.unfinished)

    @property
    def fast_paths(self) -> list[str]:
        """The names of those that are in use."""
        if not isinstance(decoder := self.decoder, PooledDecoder):
            batches = "padded batches" if decoder.abilities.pads else "batches of equal lengths"
            return [
                f"{batches} of up to {self._rows} responses" if decoder.abilities.batches else "one response at a time"
            ]
        paths = {
            "Triton attention": decoder.triton,
            "compiled layers": decoder.layers.compiled,
            "compiled sampling": decoder.compiled_sampling,
            "CUDA graphs": decoder.graphs,
        }
        return [name for name, path in paths.items() if path.enabled]

    def add(self, requests: Sequence[Request]) -> None:
        self._scheduler.add(requests)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        return self._scheduler.step()

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        return self._scheduler.drawn_since(starts)

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        return self._scheduler.abort(ids)

    def load_weights(self, weights: Weights, version: int) -> None:
        self.sleep()
        self._set_weights(weights, in_place=self._has_graphs)
        self._scheduler.resume(self._capacity(), version)

    def sleep(self) -> None:
        """A graph holds the addresses of the weights, so with graphs they stay. The pool's are not part of it."""
        self._scheduler.pause()
        with torch.inference_mode():
            self.decoder.release()
        if not self._has_graphs:
            self._free_weights()

    @property
    def _has_graphs(self) -> bool:
        return isinstance(self.decoder, PooledDecoder) and self.decoder.graphs.enabled

    def _set_weights(self, weights: Weights, in_place: bool) -> None:
        state = state_of(self._model)
        stream = AccountedWeights(weights, state)
        for name, tensor in stream:
            if in_place:
                state[name].copy_(tensor)
            else:
                # A tensor that will be written in place must not be the actor's own.
                state[name].data = tensor.clone() if self._may_capture else tensor
        stream.check_complete()
        if not self._may_capture:
            cpu_linear.prepack(self._model)

    def _free_weights(self) -> None:
        cpu_linear.unpack(self._model)
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)

    def _capacity(self) -> int:
        """The most slots that the pool may grow to."""
        if not isinstance(self.decoder, PooledDecoder):
            return self._rows * self._context
        slots = self._cache_bytes() // self.decoder.pool.slot_bytes
        if slots < 2 * self._context and self._device.type == "cuda" and not self._config.kv_cache_gb:
            log.warning(
                "The rollout has no room for a KV cache beside its weights, so it may decode one response at a time. "
                "Raise actor_rollout_ref.rollout.gpu_memory_utilization, offload the actor, or set kv_cache_gb."
            )
        return slots

    def _cache_bytes(self) -> int:
        if self._config.kv_cache_gb or self._device.type == "cpu":
            return int((self._config.kv_cache_gb or DEFAULT_CPU_CACHE_GIB) * GIB)
        weights, config = sum(one.nbytes for one in self._model.parameters()), self._model.config.get_text_config()
        return cache_bytes(self._config, config, weights, *free_and_total_bytes(self._device))


def cache_bytes(config: RolloutConfig, model_config: Any, weights: int, free: int, total: int) -> int:
    """The engine's share of the device, or what is free if that is less, after its weights and a step's own needs."""
    logits = config.max_num_seqs * model_config.vocab_size * 16
    activations = config.max_num_batched_tokens * model_config.hidden_size * 64
    return max(0, int(min(config.gpu_memory_utilization * total - weights, 0.9 * free)) - logits - activations)
