"""Tries the built-in engine's fast paths at load, and leaves on those that agree with the plain ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from verl_lite.engine.fast_path import FastPath
from verl_lite.engine.kernels import LARGEST_GAP
from verl_lite.rollout import pool_attention
from verl_lite.rollout.graphs import Capture
from verl_lite.rollout.interface import Completion, Request, Sampling
from verl_lite.rollout.pooled_decoder import EAGER, PooledDecoder
from verl_lite.rollout.sampling import sample

# Rounding may turn a near tie, and with it the rest of that row.
MOST_CHANGED_TOKENS = 0.25
# Inductor tunes its kernels for the first size that it sees, so on a GPU that must be a likely one.
TRIAL_ROWS = {"cpu": 8, "cuda": 128}


@dataclass(frozen=True)
class FastPaths:
    """Those that are wanted. The second and third build on the first."""

    triton: bool = False
    compile: bool = False
    capture: Capture | None = None


def try_fast_paths(
    decoder: PooledDecoder, wanted: FastPaths, context: int, generate: Callable[[list[Request]], list[Completion]]
) -> None:
    config, rows = decoder.model.config.get_text_config(), TRIAL_ROWS[decoder.device.type]
    decoder.triton.enabled = wanted.triton
    trial = (decoder.pool.layers[0], config.num_attention_heads, decoder.traits)
    if not decoder.triton.check(lambda: pool_attention.gap_of_triton(*trial), LARGEST_GAP):
        return
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(rows, min(3, context - 1)))

    def greedy_tokens(count: int) -> np.ndarray:
        sampling = Sampling(min(count, context - prompts.shape[1]), temperature=0)
        return np.array([one.tokens for one in generate([Request(at, prompts[at], sampling, 0) for at in range(rows)])])

    if wanted.compile:
        with decoder.layers.trial(FastPath("torch.compile of the rollout's layers", True, EAGER)):
            greedy_tokens(1)
        decoder.compiled_sampling.enabled = True
        decoder.compiled_sampling.check(lambda: _gap_of_sampling(decoder, rows), MOST_CHANGED_TOKENS)
    if wanted.capture:
        expected = greedy_tokens(3)
        decoder.capture, decoder.graphs.enabled = wanted.capture, True
        decoder.graphs.check(lambda: float((greedy_tokens(3) != expected).mean()), MOST_CHANGED_TOKENS)


def _gap_of_sampling(decoder: PooledDecoder, rows: int) -> float:
    """The share of rows with another token or log-prob."""
    generator, device = torch.Generator().manual_seed(0), decoder.device
    vocabulary = decoder.model.config.get_text_config().vocab_size
    logits = 5 * torch.randn(rows, vocabulary, generator=generator).to(device, decoder.dtype)
    uniforms, ones = torch.rand(rows, dtype=torch.float64, generator=generator), torch.ones(rows)
    settings = (uniforms, ones * (torch.arange(rows) % 2) * 0.8, torch.zeros(rows, dtype=torch.int64), ones)
    uniforms, temperature, top_k, top_p = (column.to(device) for column in settings)
    tokens, log_probs = decoder.sample(logits, uniforms, temperature, top_k, top_p, candidates=0)
    plain_tokens, plain_log_probs = sample(logits, uniforms, temperature, top_k, top_p, 0)
    return 1 - ((tokens == plain_tokens) & ((log_probs - plain_log_probs).abs() < 1e-3)).float().mean().item()
