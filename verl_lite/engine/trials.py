"""Tries a packed model's fast paths at load, and turns on those that agree with the plain ones."""

import numpy as np
import torch

from verl_lite.attention.kernels import NO_TRITON, can_be_compiled
from verl_lite.attention.traits import AttentionTraits
from verl_lite.attention.ulysses import sequence_group
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.devices.fast_path import TOLERANCE, FastPath
from verl_lite.engine import logits
from verl_lite.engine.heads import Head, PolicyHead
from verl_lite.engine.layer_runner import LayerRunner

# Inductor tunes its kernels for the first size that it sees, so on a GPU that must be a likely one.
TRIAL_LENGTH = {"cpu": 9, "cuda": 701}


def try_fused_logits(head: Head, device: torch.device, dtype: torch.dtype) -> None:
    fused = FastPath("The Triton kernel for log-probs", isinstance(head, PolicyHead), NO_TRITON)
    head.fuses_logits = fused.check(lambda: logits.gap_of_triton(device, dtype, head.logit_softcap), TOLERANCE[dtype])


@torch.no_grad()
def try_compiled_layers(
    head: Head, layers: LayerRunner, device: torch.device, sequence_parallel: int, trains: bool
) -> None:
    """Every rank must call this together. The shared forward pass is plain, so each may reach its own verdict."""
    sliding_window = getattr(head.config, "sliding_window", None)
    compiled = FastPath(
        "torch.compile of the trained and reference models",
        enabled=can_be_compiled(head.kernel, AttentionTraits.of(head.model), sliding_window),
        switch="use_torch_compile=false",
    )
    batch = _trial_batch(head, device, responses=2 * sequence_parallel)
    with layers.trial(compiled, with_gradients=trains, isolated=sequence_group(sequence_parallel).disconnected):
        head(head.prepare(batch, PassPlan(sequence_parallel), device))


def _trial_batch(head: Head, device: torch.device, responses: int) -> Batch:
    """Random responses to one random prompt."""
    context = getattr(head.config, "max_position_embeddings", None) or 2048
    length = min(TRIAL_LENGTH[device.type], context // 2)
    tokens = np.random.default_rng(0).integers(head.config.vocab_size, size=(1 + responses, length))
    return Batch(
        {
            "prompt_ids": Ragged.from_rows([tokens[0]] * responses, np.int32),
            "response_ids": Ragged.from_rows(tokens[1:], np.int32),
            "prefix": np.zeros(responses, np.int64),
        }
    )
