"""The built-in rollout, on the transformers model itself. Waiting rows take the places of finished ones."""

from collections import deque
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from verl_lite.batch import Batch
from verl_lite.batch.partition import Rows, rows_by_group
from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.engine.attention import ATTENTION_NAME
from verl_lite.engine.kernels import Kernel
from verl_lite.engine.loading import empty_model, head_size, kv_heads, load_model_config
from verl_lite.engine.memory import GIB
from verl_lite.progress import report_progress
from verl_lite.rollout import cpu_linear
from verl_lite.rollout.decoders import Decoder, SharedPromptDecoder, StockDecoder
from verl_lite.rollout.interface import AccountedWeights, Sampling, Weights, responses
from verl_lite.rollout.sampling import sample

DEFAULT_CACHE_GIB = 4


class HfRollout:
    """`kernel` is None for a model that cannot be packed. On one fp32 rank, the weights are the actor's own."""

    def __init__(
        self, source: PretrainedConfig, config: RolloutConfig, device: torch.device, kernel: Kernel | None
    ) -> None:
        self._config, self._kernel = config, kernel
        self._model: Any = empty_model(AutoModelForCausalLM, load_model_config(source), source.trust_remote_code)
        self._model.requires_grad_(False)
        if kernel:
            self._model.set_attn_implementation(ATTENTION_NAME)
        self.sleep()
        self._model.to(device)

    def load_weights(self, weights: Weights) -> None:
        self.sleep()
        parameters = dict(self._model.named_parameters())
        stream = AccountedWeights(weights, parameters)
        for name, tensor in stream:
            parameters[name].data = tensor
        stream.check_complete()
        cpu_linear.prepack(self._model)

    def sleep(self) -> None:
        cpu_linear.unpack(self._model)
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)

    @torch.inference_mode()
    def generate(self, batch: Batch, sampling: Sampling) -> Batch:
        if not len(batch):
            return responses([], [])
        longest = int(batch["prompt_ids"].lengths.max())
        capacity = min(len(batch), self._config.max_num_seqs, self._rows_that_fit(longest + sampling.max_tokens))
        pieces = [rows[at : at + capacity] for rows in rows_by_group(batch) for at in range(0, len(rows), capacity)]
        decoder: Decoder = StockDecoder(self._model)
        if self._kernel:
            prompts = (min(len(pieces), capacity), longest)
            decoder = SharedPromptDecoder(self._model, self._kernel, prompts, (capacity, sampling.max_tokens))
        return _Generation(batch, sampling, decoder, pieces).run(capacity, self._config.max_num_batched_tokens)

    def _rows_that_fit(self, length: int) -> int:
        config = self._model.config
        if not self._kernel:
            return 1  # They would not be batched anyway.
        token_bytes = 2 * config.num_hidden_layers * kv_heads(config) * head_size(config) * self._model.dtype.itemsize
        return max(1, int((self._config.kv_cache_gb or DEFAULT_CACHE_GIB) * GIB) // (token_bytes * length))


class _Generation:
    def __init__(self, batch: Batch, sampling: Sampling, decoder: Decoder, pieces: list[Rows]) -> None:
        self._prompts, self._sampling, self._decoder = batch["prompt_ids"], sampling, decoder
        self._waiting = deque(pieces)
        self._active: Rows = []
        self._streams = [np.random.default_rng(seed) for seed in batch["seed"].tolist()]
        self._tokens: list[list[int]] = [[] for _ in range(len(batch))]
        self._log_probs: list[list[float]] = [[] for _ in range(len(batch))]

    def run(self, capacity: int, prefill_tokens: int) -> Batch:
        logits: list[torch.Tensor] = []
        while self._waiting or self._active:
            while pieces := self._next_pieces(capacity - len(self._active), prefill_tokens):
                logits.append(self._decoder.admit([self._prompts[rows[0]] for rows in pieces], list(map(len, pieces))))
                self._active += [row for rows in pieces for row in rows]
                report_progress()
            tokens = self._draw(torch.cat(logits))
            remaining = self._drop_finished()
            logits = [self._decoder.step(tokens[remaining])] if remaining else []
            report_progress()
        return responses(self._tokens, self._log_probs)

    def _next_pieces(self, room: int, tokens: int) -> list[Rows]:
        pieces: list[Rows] = []
        while self._waiting and len(self._waiting[0]) <= room:
            tokens -= len(self._prompts[self._waiting[0][0]])
            if pieces and tokens < 0:
                break
            pieces.append(self._waiting.popleft())
            room -= len(pieces[-1])
        return pieces

    def _draw(self, logits: torch.Tensor) -> torch.Tensor:
        uniforms = torch.tensor([self._streams[row].random() for row in self._active], dtype=torch.float64)
        tokens, log_probs = sample(logits, uniforms.to(logits.device), self._sampling)
        for row, token, log_prob in zip(self._active, tokens.tolist(), log_probs.tolist(), strict=True):
            self._tokens[row].append(token)
            self._log_probs[row].append(log_prob)
        return tokens

    def _drop_finished(self) -> list[int]:
        """The last rows fill the gaps, so that little of the cache moves."""
        remaining = list(range(len(self._active)))
        for place in reversed(range(len(remaining))):
            tokens = self._tokens[self._active[place]]
            if tokens[-1] in self._sampling.stop_tokens or len(tokens) == self._sampling.max_tokens:
                remaining[place] = remaining[-1]
                remaining.pop()
        self._decoder.keep(remaining)
        self._active = [self._active[place] for place in remaining]
        return remaining
