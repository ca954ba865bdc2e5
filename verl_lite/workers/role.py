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
from verl_lite.data.processor import processor_of
from verl_lite.devices import memory
from verl_lite.devices.collectives import largest_over_ranks
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.models.loading import DTYPES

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
    """One rank's part of a model. The driver calls its registered methods through a handle (see `group.py`)."""

    def __init__(self, config: Config, plan: Plan) -> None:
        self.config = config
        self.plan = plan
        self.passes = plan.passes
        self.device = torch.device(config.trainer.device)
        self.dtype = DTYPES[config.trainer.precision]
        self.use_triton = self.is_on(config.trainer.use_triton)

    def is_on(self, *switches: bool | None) -> bool:
        """For a fast path's keys: false in any of them wins, and with none set it is on for CUDA."""
        return False not in switches and (True in switches or self.device.type == "cuda")


class ModelRole(Role):
    engine: Engine

    def build_engine(self, **spec: Any) -> Engine:
        common: dict[str, Any] = {"device": self.device, "dtype": self.dtype, "use_triton": self.use_triton}
        if spec["head"].per_token:  # A reward model reads only text.
            common |= {"towers": self.config.towers, "processor": processor_of(self.config)}
        return Engine(EngineSpec(seed=self.config.trainer.seed, **common | spec))

    @register(Dispatch.RANK_ZERO)
    def describe(self) -> dict[str, Any]:
        engine = self.engine
        paths = [f"{engine.head.kernel.__name__} attention"]
        if engine.head.fuses_logits:
            paths.append("fused log-probs")
        if engine.layers.compiled.enabled:
            paths.append("compiled layers")
        return {"paths": paths, "layout": engine.head.layout, "why_not_packed": engine.why_not_packed}


class TrainedRole(ModelRole):
    def build_engine(self, **spec: Any) -> Engine:
        return super().build_engine(**spec, updates=not self.config.trainer.val_only)

    @register()
    def hold_weights(self, wanted: bool) -> None:
        self.engine.hold_weights(wanted)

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
