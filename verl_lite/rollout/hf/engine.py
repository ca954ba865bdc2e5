"""The built-in rollout, on the transformers model itself. This file holds the weights; `scheduler` runs requests."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from verl_lite.attention.plan import use_planned_attention, use_stock_attention
from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.data.processor import Processor
from verl_lite.devices.memory import GIB, free_and_total_bytes
from verl_lite.models.census import Census, take_census
from verl_lite.models.loading import empty_policy
from verl_lite.models.rope import LengthRule
from verl_lite.models.vision import Vision
from verl_lite.models.weights import Weights, state_of
from verl_lite.rollout.hf import cpu_linear
from verl_lite.rollout.hf.drafting import Drafter
from verl_lite.rollout.hf.memory import cache_bytes
from verl_lite.rollout.hf.pooled_decoder import PooledDecoder
from verl_lite.rollout.hf.scheduler import Scheduler
from verl_lite.rollout.hf.stock_decoder import StockDecoder
from verl_lite.rollout.hf.trials import FastPaths, try_fast_paths
from verl_lite.rollout.interface import AccountedWeights, Completion, Request, generate

log = logging.getLogger("verl_lite")
DEFAULT_CPU_CACHE_GIB = 4
PLAIN = FastPaths()


class HfRollout:
    """A `RolloutEngine` that starts awake, with `weights` as that `version`.

    On one fp32 CPU rank, the weights are the actor's own tensors.
    """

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
        processor: Processor | None = None,
        records_routes: bool = False,
    ) -> None:
        """`packs` is false for a model that needs its own attention and cache. Pictures need a `processor`."""
        self._config = config
        self._device = device
        self._context = context
        self._may_capture = fast_paths.capture is not None
        self._model: Any = empty_policy(source, with_towers=bool(processor))
        self._vision = Vision(self._model, processor) if processor else None
        self._model.requires_grad_(False)
        self._free_weights()
        self._model.to(device)
        self._set_weights(weights, in_place=False)

        with torch.inference_mode():
            self.decoder = self._build_decoder(packs, records_routes)
            self._max_rows = self._rows_that_fit()
            rope = LengthRule.of(self._model.config.get_text_config())
            if rope and context > rope.threshold and isinstance(self.decoder, StockDecoder):
                raise NotImplementedError(f"Beyond {rope.threshold} tokens, this model's RoPE needs the packed path")
            self._scheduler = Scheduler(self.decoder, self._max_rows, context, config.max_num_batched_tokens, rope)
            self._scheduler.resume(self._capacity(), version)
            if isinstance(self.decoder, PooledDecoder):
                try_fast_paths(self.decoder, fast_paths, context, lambda requests: generate(self, requests))
        self.abort(list(self._scheduler.unfinished))  # A trial that failed leaves its requests behind.
        # A guess reads the keys of the guess before it. The Triton kernel has not written those yet, nor has a state.
        decoder = self.decoder
        can_draft = isinstance(decoder, PooledDecoder) and not (decoder.triton.enabled or decoder.has_states)
        if can_draft and config.max_draft_tokens:
            self._scheduler.drafter = Drafter(config.max_draft_tokens)

    def _build_decoder(self, packs: bool, records_routes: bool) -> PooledDecoder | StockDecoder:
        if packs:
            use_planned_attention(self._model)
            decoder = PooledDecoder(
                self._model,
                self._device,
                self._model.dtype,
                self._config.max_num_seqs,
                self._context,
                self._vision,
                records_routes,
            )
            if decoder.pool.fits_the_model:
                return decoder
        use_stock_attention(self._model)
        return StockDecoder(self._model, self._context, self._config.max_num_batched_tokens)

    def _rows_that_fit(self) -> int:
        """A model's own cache cannot be preempted piece by piece, so each of its rows needs room for a full context.

        Recurrent states may take half of the cache.
        """
        if not isinstance(self.decoder, PooledDecoder):
            full_rows = self._cache_bytes() // self.decoder.abilities.row_bytes
        elif self.decoder.has_states:
            full_rows = self._cache_bytes() // 2 // self.decoder.pool.state_bytes
        else:
            return self._config.max_num_seqs
        return max(1, min(self._config.max_num_seqs, full_rows))

    @property
    def unfinished(self) -> int:
        return len(self._scheduler.unfinished)

    @property
    def fast_paths(self) -> list[str]:
        """The names of the fast paths that are in use."""
        decoder = self.decoder
        if isinstance(decoder, StockDecoder):
            if not decoder.abilities.caches:
                return ["no cache, so that each token reads its whole context again"]
            if not decoder.abilities.batches:
                return ["one response at a time"]
            batches = "padded batches" if decoder.abilities.pads else "batches of equal lengths"
            return [f"{batches} of up to {self._max_rows} responses"]
        paths = {
            "Triton attention": decoder.triton,
            "compiled layers": decoder.layers.compiled,
            "compiled sampling": decoder.compiled_sampling,
            "CUDA graphs": decoder.graphs,
        }
        return [name for name, path in paths.items() if path.enabled]

    def counters(self) -> Counter[str]:
        """The tokens that were prefilled, guessed and guessed right so far."""
        counts = Counter(prefill_tokens=self._scheduler.prefilled_tokens)
        drafter = self._scheduler.drafter
        if drafter:
            counts.update(draft_tokens=drafter.tried, accepted_draft_tokens=drafter.accepted)
        return counts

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

    def census(self) -> Census:
        return take_census(state_of(self._model).items())

    def sleep(self) -> None:
        """A graph holds the addresses of the weights, so with graphs the weights stay. The KV pool is always freed."""
        self._scheduler.pause()
        with torch.inference_mode():
            self.decoder.release()
        if not self._has_graphs:
            self._free_weights()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # Neither FSDP's streams nor NCCL can use what this stream has cached.

    @property
    def _has_graphs(self) -> bool:
        return isinstance(self.decoder, PooledDecoder) and self.decoder.graphs.enabled

    def _set_weights(self, weights: Weights, in_place: bool) -> None:
        state = state_of(self._model)
        stream = AccountedWeights(weights, state)
        for name, tensor in stream:
            if in_place:
                state[name].copy_(tensor)
            elif self._may_capture:
                # A tensor that will be written in place must not be the actor's own.
                state[name].data = tensor.clone()
            else:
                state[name].data = tensor
        stream.check_complete()
        if not self._may_capture:
            cpu_linear.prepack(self._model)

    def _free_weights(self) -> None:
        cpu_linear.unpack(self._model)
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)

    def _capacity(self) -> int:
        """The most KV slots that the pool may grow to."""
        if not isinstance(self.decoder, PooledDecoder):
            return self._max_rows * self._context
        pool = self.decoder.pool
        slots = (self._cache_bytes() - self._max_rows * pool.state_bytes) // pool.slot_bytes
        if slots < 2 * self._context and self._device.type == "cuda" and not self._config.kv_cache_gb:
            log.warning(
                "The GPU has less free memory than the pre-flight expected, so the rollout may decode one response at "
                "a time. Look for another process on it with nvidia-smi, or offload the actor."
            )
        return slots

    def _cache_bytes(self) -> int:
        if self._config.kv_cache_gb:
            return int(self._config.kv_cache_gb * GIB)
        if self._device.type == "cpu":
            return int(DEFAULT_CPU_CACHE_GIB * GIB)
        weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        free, total = free_and_total_bytes(self._device)
        return cache_bytes(self._config, self._model.config.get_text_config(), weight_bytes, free, total)
