"""Runs a packed model over the KV pool. A decode step keeps its state on the device, so a burst needs no host."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.engine.attention import planned_inputs
from verl_lite.engine.compiler import compile_whole, mark_dynamic
from verl_lite.engine.fast_path import FastPath
from verl_lite.engine.kernels import NO_TRITON, choose_varlen_kernel
from verl_lite.engine.layers import LayerRunner
from verl_lite.engine.multimodal import backbone_of
from verl_lite.engine.segments import to_device
from verl_lite.engine.traits import AttentionTraits
from verl_lite.progress import compiling
from verl_lite.rollout.decoders import DecodeInputs, Drawn, Placement, Prefill, as_tensors
from verl_lite.rollout.graphs import Capture, Step, padded_rows
from verl_lite.rollout.kv_pool import KVPool
from verl_lite.rollout.pool_attention import DecodeAttention, PrefillAttention, TorchAttention, TritonAttention
from verl_lite.rollout.sampling import candidates_for, sample

BURST = 16
EAGER = "actor_rollout_ref.rollout.enforce_eager=true"


@dataclass(frozen=True)
class DecodeState:
    """`drawn[row, step]` is a token, its log-prob and whether it is a stop token, so that one copy fetches them all."""

    rows: DecodeInputs[Tensor]
    step: Tensor
    drawn: Tensor
    candidates: int

    @classmethod
    def of(cls, rows: DecodeInputs[Tensor], candidates: int) -> "DecodeState":
        return cls(rows, rows.seats.new_zeros(1), rows.temperature.new_zeros(*rows.uniforms.shape, 3), candidates)


class PooledDecoder:
    """It starts with every fast path off. `rollout.trials` turns on those that work."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, seats: int, context: int) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self.pool, self.layers = KVPool(model, device, seats, context), LayerRunner(model)
        self.triton = FastPath("The Triton kernel for decoding, with all that builds on it,", False, NO_TRITON)
        self.compiled_sampling = FastPath("torch.compile of sampling", False, EAGER)
        self.graphs = FastPath("Capturing the decode step as a CUDA graph", False, EAGER)
        self.capture: Capture | None = None
        self.traits, self._backbone = AttentionTraits.of(model), backbone_of(model)
        self.prefill_kernel = choose_varlen_kernel(device, dtype, self.traits)
        self._compiled_sample: Any = None
        self._captured: dict[tuple[int, ...], tuple[DecodeState, Step]] = {}

    @property
    def burst(self) -> int:
        """The plain kernel reads the device anyway, and would go on paying for a row that has ended."""
        return BURST if self.triton.enabled else 1

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        self.pool.reserve(needed, expected, capacity)

    def release(self) -> None:
        self.pool.release()

    def prefill(self, rows: list[Prefill]) -> None:
        seats = np.repeat([row.seat for row in rows], [len(row.slots) for row in rows])
        positions = np.concatenate([np.arange(len(row.slots)) for row in rows])
        self.pool.place(Placement(seats, positions, np.concatenate([row.slots for row in rows])))
        if new := [row for row in rows if row.cached < len(row.tokens)]:
            tokens = np.concatenate([row.tokens[row.cached :] for row in new])
            positions = np.concatenate([np.arange(row.cached, len(row.tokens)) for row in new])
            input_ids, position_ids = (to_device(column, self.device)[None] for column in (tokens, positions))
            plan = PrefillAttention(new, self.prefill_kernel, self.device)
            self._backbone(**planned_inputs(input_ids, position_ids, plan))

    def decode(self, inputs: DecodeInputs[np.ndarray], placed: Placement, steps: int) -> Drawn:
        self.pool.place(placed)
        rows, candidates = as_tensors(inputs, self.device), candidates_for(inputs.top_k, inputs.top_p)
        # This is the burst's only wait for the device.
        drawn = self._burst(rows, candidates, steps).drawn.cpu().numpy()[: len(inputs.seats), :steps]
        return Drawn(drawn[..., 0].astype(np.int32), drawn[..., 1], drawn[..., 2] > 0)

    def sample(self, *tensors: Tensor, candidates: int) -> tuple[Tensor, Tensor]:
        if self.compiled_sampling.enabled:
            with self.compiled_sampling.attempt():
                self._compiled_sample = self._compiled_sample or compile_whole(sample)
                mark_dynamic(tensors, 0)
                return self._compiled_sample(*tensors, candidates)
        logits, uniforms, temperature, top_k, top_p = tensors
        return sample(logits, uniforms, temperature, top_k, top_p, candidates)

    def _burst(self, rows: DecodeInputs[Tensor], candidates: int, steps: int) -> DecodeState:
        """A graph works on a copy of `rows`, so a burst in which it fails can start again without it."""
        if self.graphs.enabled:
            with self.graphs.attempt():
                state, replay = self._captured_step(rows, candidates)
                state.step.zero_()
                state.rows.remaining.zero_()  # The rows past the real ones count as ended.
                for fixed, given in zip(state.rows, rows, strict=True):
                    fixed[: len(given)] = given
                for _ in range(steps):
                    replay()
                return state
        state = DecodeState.of(rows, candidates)
        for _ in range(steps):
            self._step(state)
        return state

    def _captured_step(self, rows: DecodeInputs[Tensor], candidates: int) -> tuple[DecodeState, Step]:
        count = padded_rows(len(rows.seats))
        key = (count, rows.stop_tokens.shape[1], candidates)
        if key not in self._captured:
            assert self.capture is not None
            # All its rows have ended, so the steps that a capture runs write nothing.
            ended = DecodeInputs(*(column.new_zeros(count, *column.shape[1:]) for column in rows))
            state = DecodeState.of(ended, candidates)
            with compiling():
                self._captured[key] = state, self.capture(partial(self._step, state))
        return self._captured[key]

    def _step(self, state: DecodeState) -> None:
        rows, running = state.rows, state.rows.remaining > 0
        attention: DecodeAttention = TritonAttention if self.triton.enabled else TorchAttention
        plan = attention(self.pool.table, rows.seats, (rows.positions + 1) * running, rows.shared)
        logits = self.model(**planned_inputs(rows.tokens[None], rows.positions[None], plan)).logits[0]
        uniforms = rows.uniforms.index_select(1, state.step).view(-1)
        tokens, log_probs = self.sample(
            logits, uniforms, rows.temperature, rows.top_k, rows.top_p, candidates=state.candidates
        )
        stopped = (rows.stop_tokens == tokens[:, None]).any(-1)
        drawn = torch.stack([torch.where(running, tokens, -1).float(), log_probs, stopped.float()], -1)
        state.drawn.index_copy_(1, state.step, drawn[:, None])
        state.step.add_(1)
        rows.tokens.copy_(tokens)
        rows.remaining.sub_(1).mul_(~stopped)
        rows.positions.add_(rows.remaining > 0)
