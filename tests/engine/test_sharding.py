"""What FSDP does in an update of several micro-batches, on real workers."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import FsdpConfig, ModelConfig, OptimConfig
from verl_lite.controller import RayWorkerGroup, register
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead
from verl_lite.engine.sharding import clip_gradients

MICRO_BATCHES, LAYERS = 5, 2


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


class Counting:
    @register()
    def update(self, path, keep_gathered, recompute):
        settings = {"fsdp": FsdpConfig(keep_gathered=keep_gathered), "optim": OptimConfig(), "recompute": recompute}
        engine = Engine(EngineSpec(PolicyHead, ModelConfig(path=path), torch.device("cpu"), torch.bfloat16, **settings))
        ids = Ragged.from_rows(np.random.default_rng(0).integers(10, size=(MICRO_BATCHES, 6)), np.int32)
        batch = Batch({"prefix": np.arange(MICRO_BATCHES), "prompt_ids": ids, "response_ids": ids})
        with Operators() as operators:
            result = engine.train_step(batch, PassPlan(max_rows=1), lambda out, _: (out["log_probs"].sum(), {}), 0.0)
        return operators.seen, result.meta["grad_norm"]


@pytest.mark.parametrize("workers", [1, 2])
def test_weights_are_gathered_and_gradients_reduced_once_with_the_same_fp32_sum(workers, tiny):
    with RayWorkerGroup({"role": Counting}, workers_per_node=workers) as group:
        (each, plain_norm), (once, norm), (default, _), (recomputed, _) = (
            group["role"].update(str(tiny.model), *settings)[0]
            for settings in ((False, False), (True, False), (None, False), (True, True))
        )
    assert norm == pytest.approx(plain_norm, rel=1e-6)
    assert (each["chunk_cat"], once["chunk_cat"]) == (MICRO_BATCHES * (LAYERS + 1), LAYERS + 1)
    if workers > 1:
        assert each["all_gather_copy_in"] > MICRO_BATCHES * LAYERS and once["all_gather_copy_in"] == LAYERS + 1
    assert default == (once if workers == 1 else each)
    assert (once["packed_attention"], recomputed["packed_attention"]) == (10, 20)


def test_the_norm_of_a_gradient_as_large_as_an_embeddings_is_accurate():
    parameter = torch.nn.Parameter(torch.empty(49152, 576))
    parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) * 1e-3
    exact = parameter.grad.double().norm().item()
    assert clip_gradients([parameter], 0.5) == pytest.approx(exact, rel=1e-6)
    assert parameter.grad.double().norm().item() == pytest.approx(0.5, rel=1e-6)
