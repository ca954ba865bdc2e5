"""The device memory that a config's roles take at full size, measured on fake tensors, which hold no data.

`python -m tests.simulated.fake_run` reads lists of overrides as JSON lines. For each, it prints the pre-flight's
estimate and the measured peak of each pass, and what the actor's update sends, in GiB.
The roles, FSDP2 and the kernels' launchers are the real ones, on
rank 0 of a fake process group. The layers are not compiled, since a run must also fit where compiling falls back.
"""

import gc
import inspect
import json
import os
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

from verl_lite import load_config
from verl_lite.attention import ulysses
from verl_lite.attention.kernels import triton_flash
from verl_lite.attention.plan import use_planned_attention
from verl_lite.batch import Batch, Context, Ragged
from verl_lite.config.plan import make_plan
from verl_lite.controller import WorkerDict
from verl_lite.devices import collectives, meshes
from verl_lite.devices.memory import GIB, peak_gib
from verl_lite.engine import engine, expert_parallel, offload, replay
from verl_lite.models import loading
from verl_lite.preflight.memory.estimate import GENERATION, SYNC, Estimate
from verl_lite.preflight.models import inspect_model
from verl_lite.preflight.plugins import settle_plugins
from verl_lite.rollout.hf import engine as hf
from verl_lite.rollout.hf import pooled_decoder
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.interface import Request, Sampling
from verl_lite.workers import actor
from verl_lite.workers.group import model_roles

CUDA = torch.device("cuda")
MICRO_BATCHES = 3  # The first has no gradients yet, and the last reduces them.


class WithoutData(FakeTensorMode):
    def dispatch(self, operator, *args, **kwargs):
        try:
            return super().dispatch(operator, *args, **kwargs)
        except DataDependentOutputException:
            return 1.0


def even_exchange(chosen, experts_per_rank, group):
    """Every rank's experts get equally many tokens."""
    shares = [len(share) for share in np.array_split(range(chosen.numel()), group.size())]
    return expert_parallel.Exchange(shares, shares, chosen.flatten() % experts_per_rank)


@contextmanager
def counting_sent_bytes():
    """The list gets what this rank sends in each collective, which is all but its own share of the whole tensor."""
    sent = []

    def counted(function, whole):
        def call(*args, **kwargs):
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            sent.append(list(given.values())[whole].nbytes * (1 - 1 / given["group"].size()))
            return function(*args, **kwargs)

        return call

    wholes = {"all_gather_single": 0, "all_gather_into_tensor": 0, "all_to_all_single": 1}
    wholes |= {"reduce_scatter_single": 1, "reduce_scatter_tensor": 1}
    with mock.patch.multiple(
        dist, **{name: counted(getattr(dist, name), at) for name, at in wholes.items() if hasattr(dist, name)}
    ):
        yield sent


def do_without_data():
    """What reads values is left out: the files, the trials at load, and the kernels themselves."""
    import tests.simulated.plugin  # noqa: F401
    from tests.simulated import kernels, tensors

    def on_fastest_path(build, *_):
        head = build()
        use_planned_attention(head.model)
        head.layout = "packed"
        head.kernel = triton_flash
        head.reads_hidden_states = head.fuses_logits = True
        return head, None

    really = FakeTensor.device.fget
    FakeTensor.device = property(lambda tensor: tensors.CUDA if tensors.is_on_device(tensor) else really(tensor))
    FakeTensor.numpy = lambda tensor: np.zeros(tensor.shape, np.float32)
    hf.try_fast_paths = lambda *_: None
    pooled_decoder.choose_varlen_kernel = lambda *_: lambda query, *_: torch.empty_like(query)
    torch.utils.swap_tensors = lambda old, new: setattr(old, "data", new)  # `Module.to` swaps only fake ones.
    actor.peak_flops = lambda *_: 1
    kernels.launch = lambda *_, **__: None
    meshes.init_device_mesh = unset_fake_temporarily()(meshes.init_device_mesh)
    engine.open_model = lambda auto_class, source, config, _: loading.empty_model(auto_class, config, False)
    engine.build_on_fastest_path = on_fastest_path
    engine.try_fused_logits = engine.try_compiled_layers = lambda *_: None
    for name in ("experts", "around_experts"):
        setattr(meshes.Meshes, name, unset_fake_temporarily()(getattr(meshes.Meshes, name)))
    expert_parallel.part_for_fsdp = unset_fake_temporarily()(meshes.part_for_fsdp)
    expert_parallel.plan_exchange = even_exchange
    replay._weighting_of = lambda *_: replay.Weighting(is_sigmoid=False, is_normalised=True, scale=1.0)
    collectives._reduce_on_host = lambda value, _: value
    offload.pinned_zeros = lambda count, dtype: torch.zeros(count, dtype=dtype, pin_memory=True)


def fullest_batch(config, plan):
    """Each micro-batch is as large as it may be, and nearly every token of it has logits."""
    length = config.max_sequence_length
    rows = MICRO_BATCHES * (plan.max_rows or plan.max_tokens // length)
    rows = min(rows, plan.rows_per_rank)
    responses = Ragged.from_rows(np.ones((rows, config.data.max_response_length)), np.int32)
    prompts = Ragged.from_rows(np.tile(np.arange(rows)[:, None], config.data.max_prompt_length), np.int32)
    per_token = ("rollout_log_probs", "advantages", "old_log_probs", "ref_log_probs", "values", "returns")
    columns = dict.fromkeys(per_token, responses.like(responses.values.astype(np.float32)))
    columns["loss_mask"] = responses.like(responses.values.astype(bool))
    columns |= dict.fromkeys(("loss_weight", "policy_weight"), np.ones(rows, np.float32))
    return Batch(columns | {"prefix": np.arange(rows), "prompt_ids": prompts, "response_ids": responses})


def generate(config, weights):
    """The built-in engine's peak for a full prefill and a step of all its rows, without its KV pool."""
    from tests.simulated.memory import usage

    before = usage.allocated
    settings = config.actor_rollout_ref.rollout
    engine = HfRollout(config.actor_rollout_ref.model, settings, CUDA, config.max_sequence_length, weights)
    engine.decoder.triton.enabled = True
    prompts = [np.full(min(513, config.max_sequence_length - 1), number) for number in range(16)]
    sampling = Sampling(1, top_p=settings.top_p)
    engine.add([Request(row, Context(prompts[row % 16]), sampling, row) for row in range(settings.max_num_seqs)])
    usage.reset_peak()
    engine.step()
    pool = sum(layer.keys.nbytes + layer.values.nbytes for layer in engine.decoder.pool.layers)
    return (usage.peak - before - pool) / GIB


def measure(config):
    from tests.simulated.memory import usage

    plan = make_plan(config)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=plan.world_size)
    roles = WorkerDict._current = {}
    assert usage.allocated < GIB / 100, "An earlier config's tensors are still there"
    with WithoutData(allow_non_fake_inputs=True):
        for name, factory in model_roles(config, plan).items():
            roles[name] = factory()
        calls = {
            "log_prob": lambda batch: roles["actor"].compute_log_prob(batch),
            "ref": lambda batch: roles["ref"].compute_log_prob(batch),
            "values": lambda batch: roles["critic"].compute_values(batch),
            "critic": lambda batch: roles["critic"].update(batch, 1e-6),
            "actor": lambda batch: roles["actor"].update(batch, 1e-6),
        }
        peaks = {}
        for name in filter(plan.passes.__contains__, calls):
            with counting_sent_bytes() as sent:
                peaks[name] = calls[name](fullest_batch(config, plan.passes[name])).meta["peak_memory_gb"]
        usage.reset_peak()
        for _ in roles["actor"].engine.named_weights():
            pass
        peaks[SYNC] = peak_gib(CUDA)
        peaks[GENERATION] = generate(config, roles["actor"].engine.named_weights())
    del _
    roles.clear()
    dist.destroy_process_group()
    meshes.meshes.__init__()
    ulysses.sequence_group.cache_clear()
    gc.collect()
    return peaks, sum(sent) / GIB  # The actor's update came last.


def estimate(config):
    policy = inspect_model(config.actor_rollout_ref.model, "the model")
    critic = inspect_model(config.critic.model, "the critic") if config.uses_critic else None
    models = SimpleNamespace(actor=policy, critic=critic, reference=None, teachers={}, reward_model=None, judge=None)
    sums = Estimate(config, models, 80 * GIB)
    phases = sums.phases | {SYNC: sums.phases[SYNC] - sums.rollout_weights, GENERATION: sums.engine_without_cache}
    return {name: needed / GIB for name, needed in phases.items()}


def main():
    os.environ["SIMULATED_GPU_GIB"] = "100000"
    loading.silence_transformers()
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    configs = [settle_plugins(load_config(json.loads(line))) for line in sys.stdin]
    estimates = list(map(estimate, configs))
    do_without_data()
    for config, estimated in zip(configs, estimates, strict=True):
        measured, sent = measure(config)
        print(json.dumps({"estimated": estimated, "measured": measured, "sent": sent}), flush=True)


if __name__ == "__main__":
    main()
