"""Tries a packed model's fast paths at load, and turns on those that agree with the plain ones."""

from typing import Any

import numpy as np
import torch

from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.engine import logits
from verl_lite.engine.fast_path import TOLERANCE, FastPath
from verl_lite.engine.heads import Head, PolicyHead
from verl_lite.engine.kernels import NO_TRITON, cpu_flash, triton_flash
from verl_lite.engine.layers import LayerRunner
from verl_lite.engine.traits import AttentionTraits
from verl_lite.engine.ulysses import sequence_group

# Inductor tunes its kernels for the first size that it sees, so on a GPU that must be a likely one.
TRIAL_LENGTH = {"cpu": 9, "cuda": 701}


def try_fused_logits(head: Head, device: torch.device, dtype: torch.dtype) -> None:
    softcap = getattr(head.config, "final_logit_softcapping", None)
    fused = FastPath("The Triton kernel for log-probs", isinstance(head, PolicyHead), NO_TRITON)
    head.fuses_logits = fused.check(lambda: logits.gap_of_triton(device, dtype, softcap), TOLERANCE[dtype])


@torch.no_grad()
def try_compiled_layers(
    head: Head, layers: LayerRunner, device: torch.device, sequence_parallel: int, trains: bool
) -> None:
    """Every rank must call it together. Their shared forward pass is plain, so each may reach its own verdict."""
    config, traits = head.config, AttentionTraits.of(head.model)
    length = min(TRIAL_LENGTH[device.type], (getattr(config, "max_position_embeddings", None) or 2048) // 2)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(2 * sequence_parallel + 1, length))
    columns: dict[str, Any] = {"prompt_ids": [tokens[0]] * (len(tokens) - 1), "response_ids": tokens[1:]}
    batch = Batch({name: Ragged.from_rows(rows, np.int32) for name, rows in columns.items()})
    # The other kernels loop over the sequences in Python, which would compile anew for each micro-batch.
    needs_sdpa = getattr(config, "sliding_window", None) or traits.softcap or traits.has_chunks
    is_one_operator = head.kernel is triton_flash or (head.kernel is cpu_flash and not needs_sdpa)
    compiled = FastPath("torch.compile of the trained and reference models", is_one_operator, "use_torch_compile=false")
    with layers.trial(compiled, trains, sequence_group(sequence_parallel).disconnected):
        head(head.prepare(batch.with_columns(prefix=np.zeros(len(batch), int)), PassPlan(sequence_parallel), device))
