"""Tries the built-in engine's fast paths at load, and leaves on those that agree with the plain ones."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.kernels import LARGEST_GAP
from verl_lite.attention.traits import AttentionTraits
from verl_lite.attention.varlen import AttentionOptions
from verl_lite.batch import Context
from verl_lite.config.roles import RolloutConfig
from verl_lite.devices.fast_path import FastPath, largest_gap, relative_gap
from verl_lite.devices.transfer import to_device
from verl_lite.rollout.hf.graphs import Capture, CudaGraphs, padded_rows
from verl_lite.rollout.hf.kv_pool import LayerCache
from verl_lite.rollout.hf.pool_attention import DecodeAttention, TorchAttention, TritonAttention
from verl_lite.rollout.hf.pooled_decoder import EAGER, PooledDecoder
from verl_lite.rollout.hf.sampling import sample
from verl_lite.rollout.interface import Completion, Request, Sampling

# Rounding may turn a near tie, and with it the rest of that row.
MOST_CHANGED_TOKENS = 0.25
# Inductor tunes its kernels for the first size that it sees, so on a GPU that must be a likely one.
TRIAL_ROWS = {"cpu": 8, "cuda": 128}


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that are wanted. `compile` and `capture` both need `triton`."""

    triton: bool = False
    compile: bool = False
    capture: Capture | None = None

    @classmethod
    def wanted(cls, config: RolloutConfig, device: torch.device, use_triton: bool) -> "FastPaths":
        if config.enforce_eager or device.type == "cpu":
            return cls(use_triton)
        return cls(use_triton, compile=True, capture=CudaGraphs())


def try_fast_paths(
    decoder: PooledDecoder, wanted: FastPaths, context: int, generate: Callable[[list[Request]], list[Completion]]
) -> None:
    config = decoder.model.config.get_text_config()
    decoder.triton.enabled = wanted.triton
    widest = max(decoder.pool.layers, key=lambda layer: layer.keys.shape[-1])
    if not decoder.triton.check(
        lambda: _gap_of_triton(widest, config.num_attention_heads, decoder.traits), LARGEST_GAP
    ):
        return
    if decoder.has_states:  # The states grow with the rows, and a graph would hold their old addresses.
        return

    rows = TRIAL_ROWS[decoder.device.type]
    prompt_length = min(3, context - 1)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(rows, prompt_length))

    def greedy_tokens(max_tokens: int, rows: int) -> np.ndarray:
        sampling = Sampling(min(max_tokens, context - prompt_length), temperature=0)
        requests = [Request(row, Context(prompts[row]), sampling, seed=0) for row in range(rows)]
        return np.array([completion.tokens for completion in generate(requests)])

    if wanted.compile:
        with decoder.layers.trial(FastPath("torch.compile of the rollout's layers", True, EAGER)):
            greedy_tokens(1, rows)
        decoder.compiled_sampling.enabled = True
        decoder.compiled_sampling.check(lambda: _gap_of_sampling(decoder, rows), MOST_CHANGED_TOKENS)

    # A model with experts may have graphs for few rows only.
    while rows and padded_rows(rows) > decoder.experts.most_rows:
        rows //= 2
    if wanted.capture and rows:
        expected = greedy_tokens(3, rows)
        decoder.capture = wanted.capture
        decoder.graphs.enabled = True
        decoder.graphs.check(lambda: float((greedy_tokens(3, rows) != expected).mean()), MOST_CHANGED_TOKENS)


def _gap_of_triton(like: LayerCache, heads: int, traits: AttentionTraits) -> float:
    """The largest relative error of the kernel's results and of what it writes, with and without a window."""
    device = like.keys.device
    _, kv_heads, head_size = like.keys.shape
    generator = torch.Generator().manual_seed(0)
    pool_size = 300
    table = torch.randperm(pool_size, generator=generator).view(3, 100).to(device, torch.int32)
    batch_slots = to_device([2, 0], device)
    lengths = to_device([1, 99], device)
    shared = to_device([0, 70], device)

    def random_tensor(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, head_size, generator=generator).to(like.keys)

    query = random_tensor(len(batch_slots), heads)
    key = random_tensor(len(batch_slots), kv_heads)
    value = random_tensor(len(batch_slots), kv_heads)
    old_keys = random_tensor(pool_size, kv_heads)
    old_values = random_tensor(pool_size, kv_heads)

    def outputs_and_writes(attention: DecodeAttention, options: AttentionOptions) -> list[Tensor]:
        cache = LayerCache(key, value)
        cache.keys = old_keys
        cache.values = old_values
        cache.resize(pool_size)  # This makes copies, and notes their addresses.
        module: Any = SimpleNamespace(layer_cache=cache)
        output = attention(table, batch_slots, lengths, shared).attend(module, query, key, value, options)
        return [*output, cache.keys - old_keys, cache.values - old_values]

    gaps = []
    for options in traits.trial_options(heads, device, query.dtype):
        ours = outputs_and_writes(TritonAttention, options)
        expected = outputs_and_writes(TorchAttention, options)
        for actual, wanted in zip(ours, expected, strict=True):
            gaps.append(relative_gap([actual], [wanted]))
    return largest_gap(gaps)


def _gap_of_sampling(decoder: PooledDecoder, rows: int) -> float:
    """The share of rows with another token or log-prob."""
    device = decoder.device
    generator = torch.Generator().manual_seed(0)
    vocab_size = decoder.model.config.get_text_config().vocab_size
    logits = 5 * torch.randn(rows, vocab_size, generator=generator).to(device, decoder.dtype)
    uniforms = torch.rand(rows, dtype=torch.float64, generator=generator).to(device)
    temperature = (0.8 * (torch.arange(rows) % 2)).to(device)  # Every other row is greedy.
    top_k = torch.zeros(rows, dtype=torch.int64).to(device)
    top_p = torch.ones(rows).to(device)

    tokens, log_probs = decoder.sample(logits, uniforms, temperature, top_k, top_p, candidates=0, min_p=0 * top_p)
    plain_tokens, plain_log_probs = sample(logits, uniforms, temperature, top_k, top_p, candidates=0)
    agrees = (tokens == plain_tokens) & ((log_probs - plain_log_probs).abs() < 1e-3)
    return 1 - agrees.float().mean().item()
