"""What the roles share."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from verl_lite.batch import Batch
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, register
from verl_lite.engine import memory
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.loading import DTYPES
from verl_lite.engine.sharding import largest_over_ranks

Method = TypeVar("Method", bound=Callable[..., Batch])


def phase(method: Method) -> Method:
    """A data-parallel method whose result also carries the longest time and highest peak memory of any rank."""

    @register(Dispatch.DATA_PARALLEL)
    @functools.wraps(method)
    def measured(role: "Role", *args: Any, **kwargs: Any) -> Batch:
        memory.reset_peak(role.device)
        start = time.perf_counter()
        with torch.profiler.record_function(method.__qualname__):
            result = method(role, *args, **kwargs)
        usage = {"seconds": time.perf_counter() - start, "peak_memory_gb": memory.peak_gib(role.device)}
        return Batch(result.columns, result.meta | {name: largest_over_ranks(value) for name, value in usage.items()})

    return cast(Method, measured)


class Role:
    def __init__(self, config: Config, plan: Plan) -> None:
        self.config, self.plan, self.passes = config, plan, plan.passes
        self.device, self.dtype = torch.device(config.trainer.device), DTYPES[config.trainer.precision]
        self.use_triton = self.is_on(config.trainer.use_triton)

    def is_on(self, *switches: bool | None) -> bool:
        """For a fast path's keys: false in any of them wins, and with none set it is on for CUDA."""
        return False not in switches and (True in switches or self.device.type == "cuda")


class ModelRole(Role):
    engine: Engine

    def build_engine(self, **spec: Any) -> Engine:
        common: dict[str, Any] = {"device": self.device, "dtype": self.dtype, "use_triton": self.use_triton}
        return Engine(EngineSpec(seed=self.config.trainer.seed, **common | spec))

    @register(Dispatch.RANK_ZERO)
    def describe(self) -> dict[str, Any]:
        engine = self.engine
        used = {"fused log-probs": engine.head.fuses_logits, "compiled layers": engine.layers.compiled.enabled}
        paths = [f"{engine.head.kernel.__name__} attention", *(name for name, on in used.items() if on)]
        return {"paths": paths, "layout": engine.head.layout, "why_not_packed": engine.why_not_packed}


class TrainedRole(ModelRole):
    def build_engine(self, **spec: Any) -> Engine:
        engine = super().build_engine(**spec, updates=not self.config.trainer.val_only)
        if not self.config.trainer.val_only:
            engine.allocate_optimizer()
        return engine

    @register(slow=True)
    def save(self, folder: Path) -> dict[Path, str]:
        return self.engine.save(folder)

    @register(slow=True)
    def load(self, folder: Path) -> None:
        self.engine.load(folder)


def row_sums(per_token: dict[str, torch.Tensor], columns: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Statistics over each response's unmasked tokens."""
    zeros = torch.zeros_like(columns["loss_weight"])
    return {
        name: zeros.index_add(0, columns["row"], values.detach().float() * columns["loss_mask"])
        for name, values in per_token.items()
    }
