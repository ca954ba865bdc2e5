"""Qwen3.5's linear attention, a gated delta rule, over runs of tokens that each start from a state of their own.

A shared prompt is then an initial state. transformers supplies the recurrence, from flash-linear-attention where that
is installed.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, silu, softplus

from verl_lite.devices.transfer import to_device

PARTS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "A_log", "value_dim", "head_k_dim")
CHUNK = 64  # The recurrence pads each run to a multiple of this anyway.


class Inputs(NamedTuple):
    """`mixed` is [token, channel]: queries, keys and values before their convolution with `taps`.

    `decay` and `beta` are [token, value head].
    """

    mixed: Tensor
    decay: Tensor
    beta: Tensor
    taps: Tensor


class State(NamedTuple):
    """For each sequence: its last few rows of `mixed`, and its [value head, key size, value size] in fp32."""

    tail: Tensor
    memory: Tensor

    def take(self, rows: Tensor) -> "State":
        return State(self.tail.index_select(0, rows), self.memory.index_select(0, rows))


def linear_layers(model: nn.Module) -> list[Any]:
    """Those that have Qwen3.5's parts. Any other kind of linear attention takes the padded path."""
    return [module for module in model.modules() if all(hasattr(module, part) for part in PARTS)]


def use_planned_recurrence(model: nn.Module) -> None:
    """From now on, a call that brings an `attention_plan` goes to that plan's `recur`."""
    for module in linear_layers(model):
        module.forward = partial(_forward, module)


def _forward(module: Any, hidden_states: Tensor, *args: Any, attention_plan: Any = None, **kwargs: Any) -> Tensor:
    if attention_plan is None:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    hidden = hidden_states[0]
    decay = -module.A_log.float().exp() * softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    inputs = Inputs(module.in_proj_qkv(hidden), decay, module.in_proj_b(hidden).sigmoid(), module.conv1d.weight[:, 0])
    output = attention_plan.recur(module, inputs)
    gated = module.norm(output.flatten(0, 1), module.in_proj_z(hidden).view(-1, module.head_v_dim))
    return module.out_proj(gated.view(1, len(hidden), -1))


def empty_state(module: Any, inputs: Inputs, sequences: int) -> State:
    channels, taps = inputs.taps.shape
    memory = inputs.decay.new_zeros(sequences, inputs.decay.shape[1], module.head_k_dim, module.head_v_dim)
    return State(inputs.mixed.new_zeros(sequences, taps - 1, channels), memory)


class Runs:
    """Runs of a row's tokens, in padded batches of similar lengths. `tokens` lists them in the order of the results."""

    def __init__(self, runs: list[range], device: torch.device) -> None:
        lengths = np.array([len(run) for run in runs])
        starts = np.array([run.start for run in runs])
        size_class = np.ceil(np.log2(np.maximum(lengths / CHUNK, 1)))
        members = [np.flatnonzero(size_class == kind) for kind in np.unique(size_class)]
        self._batches = [_Batch.of(some, starts[some], lengths[some], device) for some in members]
        order = np.concatenate(members)
        self._in_given_order = to_device(np.argsort(order), device)
        self.tokens = np.concatenate([runs[index] for index in order])

    def run(self, module: Any, inputs: Inputs, initial: State) -> tuple[Tensor, State]:
        """The outputs of `tokens`, and each run's last state."""
        outputs = []
        states = []
        for batch in self._batches:
            # A padding token has neither decay nor a write, so it leaves the state as it is.
            decay, beta = (batch.padded(gate) * batch.is_token[..., None] for gate in (inputs.decay, inputs.beta))
            padded = Inputs(batch.padded(inputs.mixed), decay, beta, inputs.taps)
            output, state = advance(module, padded, initial.take(batch.members), batch.lengths)
            outputs.append(output.flatten(0, 1).index_select(0, batch.real_places))
            states.append(state)
        last = State(*map(torch.cat, zip(*states, strict=True)))
        return torch.cat(outputs), last.take(self._in_given_order)


class _Batch(NamedTuple):
    members: Tensor
    lengths: Tensor
    sources: Tensor
    is_token: Tensor
    real_places: Tensor

    @classmethod
    def of(cls, members: np.ndarray, starts: np.ndarray, lengths: np.ndarray, device: torch.device) -> "_Batch":
        steps = np.arange(lengths.max())
        is_token = steps < lengths[:, None]
        arrays = (members, lengths, starts[:, None] + steps * is_token, is_token, np.flatnonzero(is_token))
        return cls(*(to_device(array, device) for array in arrays))

    def padded(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)


def advance(module: Any, inputs: Inputs, state: State, lengths: Tensor) -> tuple[Tensor, State]:
    """Here the inputs are [sequence, token, ...], of which each sequence has its `lengths`."""
    history = torch.cat([state.tail, inputs.mixed], 1)
    is_one_step = inputs.mixed.shape[1] == 1
    if is_one_step:
        mixed = (history * inputs.taps.T).sum(1, keepdim=True)
        tail = history[:, 1:]
    else:
        mixed = conv1d(history.mT, inputs.taps[:, None], groups=len(inputs.taps)).mT
        last_places = lengths[:, None] + torch.arange(state.tail.shape[1], device=lengths.device)
        tail = history.gather(1, last_places[..., None].expand_as(state.tail))

    heads = inputs.decay.shape[-1]
    value_width = heads * module.head_v_dim
    key_width = (mixed.shape[-1] - value_width) // 2
    query, key, value = silu(mixed).split([key_width, key_width, value_width], -1)
    repeats = module.num_v_heads // module.num_k_heads
    query, key = (part.unflatten(-1, (-1, module.head_k_dim)).repeat_interleave(repeats, 2) for part in (query, key))

    library = sys.modules[type(module).__module__]
    is_decoding = is_one_step and not torch.is_grad_enabled()  # The kernel for one step has no backward pass.
    rule = library.torch_recurrent_gated_delta_rule if is_decoding else library.torch_chunk_gated_delta_rule
    output, memory = rule(
        query,
        key,
        value.unflatten(-1, (heads, -1)),
        g=inputs.decay,
        beta=inputs.beta,
        initial_state=state.memory,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, State(tail, memory)
