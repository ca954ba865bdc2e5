"""`count_update MODEL` prints the FLOPs and bytes of G's update as JSON. It runs on this code and on release 1.

The real engine makes the update, in bf16 under FSDP on one rank, with no recomputation and the kernels that it would
choose on CUDA. A hand-written kernel counts as moving each of its tensors once. A compiled layer counts as Inductor's
scheduler says, though that schedules for a CPU here.
"""

import json
import logging
import sys

import numpy as np
import torch
import torch.distributed as dist
import triton
from torch._inductor import compile_fx, metrics
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from benchmarks.meter import Meter, size_of
from benchmarks.workload import G
from verl_lite.attention import kernels
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig
from verl_lite.devices import compiler
from verl_lite.engine import heads, logits
from verl_lite.engine.engine import Engine, EngineSpec

PROMPT_TOKENS = 96
# Four groups fill it, so all micro-batches have the size for which Inductor counts.
BUDGET = 4 * (PROMPT_TOKENS + G.samples * G.new_tokens)
meter = Meter()


def count_instead_of_running(graph, inputs, **options):
    metrics.reset()
    compiled = compile_fx.compile_fx_inner(graph, inputs, **options)
    fused_bytes = sum(4 * words for node, words in metrics.nodes_num_elem if not node.is_extern())
    assert fused_bytes

    def run(arguments):
        meter.add(fused_bytes)
        with meter.inside(fused=True):
            return graph(*arguments)

    compiled.current_callable = run
    return compiled


def use_the_cuda_paths(engine):
    heads.LOGITS_IN_A_CHUNK["cpu"] = heads.LOGITS_IN_A_CHUNK["cuda"]
    triton.JITFunction.run = lambda _, *args, **kwargs: meter.add(size_of(args, kwargs))
    torch._logging.set_logs(inductor_metrics=True)  # Inductor counts only while that log is on.
    logging.getLogger("torch._inductor.compile_fx.__inductor_metrics").addFilter(lambda _: False)
    torch.compiler.config.force_disable_caches = True
    compiler.BACKEND = lambda graph, inputs: compile_fx.compile_fx(
        graph, inputs, count_instead_of_running, dict(compiler.INDUCTOR_OPTIONS)
    )
    with engine.layers.trial(engine.layers.compiled):
        pass
    engine.head.kernel, engine.head.fuses_logits, engine.layers.compiled.enabled = kernels.triton_flash, True, True


def count_as(part, owner, *names):
    for name in names:
        setattr(owner, name, meter.inside(part)(getattr(owner, name)))


def main(path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    spec = EngineSpec(
        heads.PolicyHead, ModelConfig(path=path), torch.device("cpu"), torch.bfloat16, optim=OptimConfig()
    )
    engine, rows = Engine(spec), G.prompts * G.samples
    use_the_cuda_paths(engine)
    count_as("Logits", logits._ChunkedSoftmax, "forward", "backward")
    count_as("FSDP and AdamW", FSDPParamGroup, "unshard", "wait_for_unshard", "post_backward")
    count_as("FSDP and AdamW", Engine, "_apply_gradients")
    prefixes = np.arange(rows) // G.samples
    prompts = Ragged.from_rows(np.tile(prefixes[:, None], PROMPT_TOKENS), np.int32)
    responses = Ragged.from_rows(np.tile(np.arange(rows)[:, None], G.new_tokens), np.int32)
    batch = Batch({"prefix": prefixes, "prompt_ids": prompts, "response_ids": responses})
    plan = PassPlan(max_tokens=BUDGET)
    with meter, meter.inside("Layers"):
        engine.train_step(batch, plan, lambda outputs, _: (outputs["log_probs"].sum(), {}), 0.0, entropy="value")
    assert engine.layers.compiled.enabled
    print(json.dumps({"flops": meter.flops, "bytes": meter.bytes}))


if __name__ == "__main__":
    main(sys.argv[1])
