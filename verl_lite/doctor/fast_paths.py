"""Tries each fast path, and offload, against the plain path on every rank."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from verl_lite.attention import kernels
from verl_lite.attention.traits import AttentionTraits
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan, make_plan
from verl_lite.config.roles import FsdpConfig
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup, WorkerDict, register
from verl_lite.controller.dispatch import gathered
from verl_lite.devices.fast_path import FastPath, recorded_trials, relative_gap
from verl_lite.doctor.results import Result
from verl_lite.doctor.task import SHAPE, VOCABULARY
from verl_lite.engine.engine import Engine, EngineSpec, Tensors
from verl_lite.engine.heads import PolicyHead
from verl_lite.errors import name_ranks
from verl_lite.models.loading import DTYPES
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.workers.role import Role

# How far two updates may move the log-probs otherwise than the plain path does, as a share of that move.
LARGEST_GAP = {torch.float32: 0.01, torch.bfloat16: 0.1}
OFFLOADS = {
    "param_offload, optimizer_offload": FsdpConfig(param_offload=True, optimizer_offload=True),
    "offload_policy": FsdpConfig(offload_policy=True),
}
# A word in the cause, and what to do about it.
CURES = {
    "compiler": "Install gcc and g++ on every node, or point CC and CXX at them.",
    "Python.h": "Install Python's headers on every node (python3-dev).",
    "No module named 'triton'": "Install the build of torch for CUDA, which brings Triton.",
    "differs from the plain path": "Runs do without it. Please report this, with the file below.",
}


@dataclass(frozen=True)
class Trial:
    """`cause` is None where the path is in use."""

    label: str
    gap: float | None
    cause: str | None
    switch: str


class Examiner(Role):
    """The role that builds the real engines on the small model. Each tries its fast paths as it does in a run."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, make_plan(config))
        roles = config.actor_rollout_ref
        self._plain = EngineSpec(PolicyHead, roles.model, self.device, self.dtype, optim=roles.actor.optim)
        self._expected = self._move_of_log_probs(Engine(self._plain))

    @register(slow=True)
    def try_fast_paths(self) -> tuple[list[Trial], float]:
        """Each path's own trial, and the gap of two whole updates on all those that passed."""
        roles = self.config.actor_rollout_ref
        compiles = self.is_on(roles.actor.use_torch_compile)
        with recorded_trials() as paths:
            self._try_library_kernels()
            engine = Engine(replace(self._plain, use_triton=self.use_triton, compile=compiles, recompute=True))
            gap = relative_gap([self._move_of_log_probs(engine)], [self._expected])
            wanted = FastPaths.wanted(roles.rollout, self.device, self.use_triton)
            context = self.config.max_sequence_length
            HfRollout(roles.model, roles.rollout, self.device, context, engine.named_weights(), True, wanted)
        return [Trial(path.name, path.gap, path.cause, path.switch) for path in paths], gap

    @register(slow=True)
    def try_offload(self, fsdp: FsdpConfig) -> float:
        return relative_gap([self._move_of_log_probs(Engine(replace(self._plain, fsdp=fsdp)))], [self._expected])

    def _try_library_kernels(self) -> None:
        candidates: dict[str, kernels.Kernel] = {}
        if self.device.type == "cpu":
            candidates["CPU flash attention"] = kernels.cpu_flash
        elif self.dtype == torch.bfloat16:
            candidates["torch's varlen attention"] = kernels.torch_varlen
            if find_spec("flash_attn"):
                candidates["flash-attn"] = kernels.flash_attn
        traits = AttentionTraits(SHAPE["head_dim"])
        for name, kernel in candidates.items():
            measure = partial(kernels.gap_to_sdpa, kernel, self.device, self.dtype, traits)
            FastPath(name, enabled=True, switch="").check(measure, kernels.LARGEST_GAP)

    def _move_of_log_probs(self, engine: Engine) -> torch.Tensor:
        """Two updates on rows of this rank's own, in several micro-batches with shared prompts."""
        tokens = np.random.default_rng(WorkerDict.current().rank).integers(VOCABULARY, size=(6, 40))
        columns = {"prompt_ids": tokens[[0, 0, 1, 1]], "response_ids": tokens[2:]}
        batch = Batch({name: Ragged.from_rows(rows, np.int32) for name, rows in columns.items()})
        batch = batch.with_columns(prefix=np.array([0, 0, 1, 1]))
        plan = PassPlan(max_rows=2)
        before = engine.forward(batch, plan)["log_probs"].values
        for _ in range(2):
            engine.train_step(batch, plan, _likelihood_loss, self.config.actor_rollout_ref.actor.optim.lr)
        return torch.tensor(engine.forward(batch, plan)["log_probs"].values - before)


def _likelihood_loss(outputs: Tensors, columns: Tensors) -> tuple[torch.Tensor, Tensors]:
    return -outputs["log_probs"].mean(), {}


def check_fast_paths(workers: RayWorkerGroup, config: Config) -> Iterator[Result]:
    workers.add_role("examiner", partial(Examiner, config))
    examiner = workers.role("examiner", Examiner)
    by_rank = gathered(examiner.try_fast_paths())
    trials = [{trial.label: trial for trial in found} for found, _ in by_rank]
    for label in dict.fromkeys(label for found in trials for label in found):
        yield _judge_path(label, {rank: found[label] for rank, found in enumerate(trials) if label in found})
    limit = LARGEST_GAP[DTYPES[config.trainer.precision]]
    cure = "Train with trainer.use_triton=false, and please report this, with the file below."
    yield _judge_update("Two updates on the fast paths", [gap for _, gap in by_rank], limit, cure)
    if config.trainer.device == "cuda":
        for name, fsdp in OFFLOADS.items():
            cure = f"Train without {name}, and please report this, with the file below."
            yield _judge_update(name, gathered(examiner.try_offload(fsdp)), limit, cure)


def _judge_path(label: str, by_rank: dict[int, Trial]) -> Result:
    dropped = {rank: trial for rank, trial in by_rank.items() if trial.cause}
    if not dropped:
        return Result(
            label, "pass", f"Within {max(trial.gap or 0 for trial in by_rank.values()):.2g} of the plain path"
        )
    trial = next(iter(dropped.values()))
    cures = [cure for word, cure in CURES.items() if word in str(trial.cause)]
    cure = cures[0] if cures else "Runs do without it."
    if trial.switch:
        cure += f" {trial.switch} skips the trial."
    return Result(label, "fallback", f"On {name_ranks(list(dropped))}: {trial.cause}", cure)


def _judge_update(name: str, gaps: list[float], limit: float, cure: str) -> Result:
    wrong = {rank: gap for rank, gap in enumerate(gaps) if not gap <= limit}
    if not wrong:
        return Result(name, "pass", f"Within {max(gaps):.2g} of the plain path")
    found = f"On {name_ranks(list(wrong))}, {max(wrong.values()):.2g} off the plain path; rounding explains {limit}."
    return Result(name, "fail", found, cure)
