"""Runs a packed model over the KV pool. A decode step keeps its state on the device, so a burst needs no host."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.kernels import NO_TRITON, choose_varlen_kernel
from verl_lite.attention.plan import planned_inputs
from verl_lite.attention.traits import AttentionTraits
from verl_lite.devices.compiler import compile_whole, mark_dynamic
from verl_lite.devices.fast_path import FastPath
from verl_lite.devices.transfer import to_device
from verl_lite.engine.experts import watch_routers
from verl_lite.engine.layer_runner import LayerRunner
from verl_lite.models.multimodal import without_output_layer
from verl_lite.models.picture_places import place_pictures
from verl_lite.models.rope import LengthRule, Rotary
from verl_lite.models.vision import Vision
from verl_lite.rollout.hf.decoders import ROUTES, DecodeInputs, DecodeOutputs, Placement, Prefill, as_tensors
from verl_lite.rollout.hf.graphs import Capture, Experts, Step, padded_rows
from verl_lite.rollout.hf.kv_pool import KVPool
from verl_lite.rollout.hf.pool_attention import DecodeAttention, TorchAttention, TritonAttention
from verl_lite.rollout.hf.prefill_attention import PrefillAttention
from verl_lite.rollout.hf.sampling import candidates_for, likeliest, sample
from verl_lite.utils.progress import compiling

BURST = 16
EAGER = "actor_rollout_ref.rollout.enforce_eager=true"


@dataclass(frozen=True)
class DecodeState:
    """All that a decode step reads and writes, apart from the KV pool.

    `outputs[row, step]` is a token, its log-prob and whether it is a stop token, so that one copy fetches them all.
    """

    rows: DecodeInputs[Tensor]
    step: Tensor
    outputs: Tensor
    candidates: int
    kept_width: int
    records: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: DecodeInputs[Tensor], candidates: int, kept_width: int) -> "DecodeState":
        step = rows.batch_slots.new_zeros(1)
        outputs = rows.temperature.new_zeros(*rows.uniforms.shape, 3)
        return cls(rows, step, outputs, candidates, kept_width)

    def record(self, name: str, values: Tensor) -> None:
        """A record gets its memory in the first step, which a capture runs before it records any kernel."""
        if name not in self.records:
            self.records[name] = values.new_zeros(*self.rows.uniforms.shape, *values.shape[1:])
        self.records[name].index_copy_(1, self.step, values[:, None])


class PooledDecoder:
    """The decoder for a packed model. Every fast path starts off, and `trials.py` turns on those that work."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        max_rows: int,
        context: int,
        vision: Vision | None = None,
        records_routes: bool = False,
    ) -> None:
        self._vision = vision
        self.model = model
        self.device = device
        self.dtype = dtype
        self.pool = KVPool(model, device, max_rows, context)
        self.has_states = bool(self.pool.states)
        self._routers = watch_routers(model) if records_routes else []
        self.layers = LayerRunner(model)
        self.triton = FastPath("The Triton kernel for decoding", False, NO_TRITON)
        self.compiled_sampling = FastPath("torch.compile of sampling", False, EAGER)
        self.graphs = FastPath("Capturing the decode step as a CUDA graph", False, EAGER)
        self.capture: Capture | None = None
        self.rotary = Rotary(model)
        self.experts = Experts(model, device, dtype)
        self.traits = AttentionTraits.of(model)
        self._backbone = without_output_layer(model)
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

    def prefill(self, rows: list[Prefill]) -> dict[str, np.ndarray]:
        self.pool.place(_placement_of(rows))
        self.pool.clear_states([row.batch_slot for row in rows])
        records = {}
        with_new_tokens = [row for row in rows if row.has_new_tokens]
        if with_new_tokens:
            self._read(with_new_tokens)
            records = {name: values.cpu().numpy() for name, values in self._routes().items()}
        self.pool.copy_states({row.batch_slot: row.twin for row in rows if row.twin is not None})
        return records

    def _routes(self) -> dict[str, Tensor]:
        """The experts of the tokens that the model has just read."""
        if not self._routers:
            return {}
        chosen = torch.stack([router.routing[1] for router in self._routers], 1)
        return {ROUTES: chosen.to(torch.uint8 if self._routers[0].num_experts <= 256 else torch.int16)}

    def _read(self, rows: list[Prefill]) -> None:
        tokens = np.concatenate([row.tokens[row.cached :] for row in rows])
        positions = np.concatenate([np.arange(row.cached, len(row.tokens)) for row in rows])
        input_ids = to_device(tokens, self.device)[None]
        position_ids = to_device(positions, self.device)[None]
        if self.rotary.rule:
            lengths = np.concatenate([_lengths_when_computed(row, self.rotary.rule) for row in rows])
            self.rotary.lengths = to_device(lengths, self.device)[None]
        both_ways = bool(self._vision and self._vision.attends_both_ways)
        plan = PrefillAttention(rows, self.prefill_kernel, self.device, both_ways)
        arguments = planned_inputs(input_ids, position_ids, plan)
        if self._vision:
            arguments["pictures"] = place_pictures(tokens, [row.stretch for row in rows])
        with plan.reading(self.pool.layers):
            self._backbone(**arguments)

    def decode(self, inputs: DecodeInputs[np.ndarray], placement: Placement, steps: int) -> DecodeOutputs:
        self.pool.place(placement)
        rows = as_tensors(inputs, self.device)
        candidates = candidates_for(inputs.top_k, inputs.top_p, inputs.min_p)
        state = self._run_burst(DecodeState.of(rows, candidates, int(inputs.kept_width.max())), steps)
        outputs = state.outputs.cpu().numpy()  # This is the burst's only wait for the device.
        outputs = outputs[: len(inputs.batch_slots), :steps]
        records = {name: values.cpu().numpy()[: len(outputs), :steps] for name, values in state.records.items()}
        return DecodeOutputs(outputs[..., 0].astype(np.int32), outputs[..., 1], outputs[..., 2] > 0, records)

    def sample(
        self,
        logits: Tensor,
        uniforms: Tensor,
        temperature: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        candidates: int,
        min_p: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if self.compiled_sampling.enabled:
            with self.compiled_sampling.attempt():  # If the compiled function fails, the plain one below takes over.
                if self._compiled_sample is None:
                    self._compiled_sample = compile_whole(sample)
                mark_dynamic([logits, uniforms, temperature, top_k, top_p, min_p], dimension=0)
                return self._compiled_sample(logits, uniforms, temperature, top_k, top_p, candidates, min_p)
        return sample(logits, uniforms, temperature, top_k, top_p, candidates, min_p)

    def _run_burst(self, state: DecodeState, steps: int) -> DecodeState:
        if self.graphs.enabled and padded_rows(len(state.rows.batch_slots)) <= self.experts.most_rows:
            # A graph works on a copy of `state`, so a burst in which it fails can start again without it.
            with self.graphs.attempt():
                return self._replay_burst(state, steps)
        for _ in range(steps):
            self._step(state)
        return state

    def _replay_burst(self, start: DecodeState, steps: int) -> DecodeState:
        state, replay = self._captured_step(start)
        state.step.zero_()
        state.rows.remaining.zero_()  # The rows past the real ones count as ended.
        for graph_input, given in zip(state.rows, start.rows, strict=True):
            graph_input[: len(given)] = given
        for _ in range(steps):
            replay()
        return state

    def _captured_step(self, like: DecodeState) -> tuple[DecodeState, Step]:
        """The graph for these shapes, which is captured at first use, and the state that it works on."""
        rows = like.rows
        count = padded_rows(len(rows.batch_slots))
        key = (count, rows.stop_tokens.shape[1], like.candidates, like.kept_width)
        if key not in self._captured:
            assert self.capture is not None
            # Rows of zeros have ended, so the steps that a capture runs write nothing to the pool.
            zeros = [column.new_zeros(count, *column.shape[1:]) for column in rows]
            state = DecodeState.of(DecodeInputs(*zeros), like.candidates, like.kept_width)
            with compiling(), self.experts.without_waits():
                replay = self.capture(partial(self._step, state))
            self._captured[key] = (state, replay)
        return self._captured[key]

    def _step(self, state: DecodeState) -> None:
        """Sample one token for each row. `state` changes only in place, so that a graph can repeat the step."""
        rows = state.rows
        running = rows.remaining > 0
        lengths = (rows.positions + 1) * running  # Attention skips a row of length 0.
        attention: DecodeAttention = TritonAttention if self.triton.enabled else TorchAttention
        plan = attention(self.pool.table, rows.batch_slots, lengths, rows.shared)
        if self.rotary.rule:
            self.rotary.lengths = rows.positions[None] + 1
        positions = rows.positions + rows.shifts if self._vision else rows.positions
        logits = self.model(**planned_inputs(rows.tokens[None], positions[None], plan)).logits[0]

        uniforms = rows.uniforms.index_select(1, state.step).view(-1)
        tokens, log_probs = self.sample(
            logits, uniforms, rows.temperature, rows.top_k, rows.top_p, state.candidates, rows.min_p
        )
        records = likeliest(logits, rows.temperature, state.kept_width) if state.kept_width else {}
        for name, values in (records | self._routes()).items():
            state.record(name, values)
        stopped = (rows.stop_tokens == tokens[:, None]).any(-1)
        outputs = torch.stack([torch.where(running, tokens, -1).float(), log_probs, stopped.float()], -1)
        state.outputs.index_copy_(1, state.step, outputs[:, None])

        state.step.add_(1)
        rows.tokens.copy_(tokens)
        rows.remaining.sub_(1)
        rows.remaining.mul_(~stopped)
        rows.positions.add_(rows.remaining > 0)


def _placement_of(rows: list[Prefill]) -> Placement:
    lengths = [len(row.kv_slots) for row in rows]
    return Placement(
        batch_slots=np.repeat([row.batch_slot for row in rows], lengths),
        positions=np.concatenate([np.arange(length) for length in lengths]),
        kv_slots=np.concatenate([row.kv_slots for row in rows]),
    )


def _lengths_when_computed(row: Prefill, rule: LengthRule) -> np.ndarray:
    """For each new token, the sequence length that decides its rotary frequencies.

    As in stock generation, `longrope` computes all keys again when a sequence turns long, and `dynamic` never does.
    """
    if rule.is_dynamic:
        return np.maximum(row.prompt_length, np.arange(row.cached, len(row.tokens)) + 1)
    return np.full(len(row.tokens) - row.cached, len(row.tokens) + 1)
