"""Generation, with weights that come straight from the actor in the same process."""

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, WorkerDict, register
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine.engine import Engine
from verl_lite.rollout.graphs import CudaGraphs
from verl_lite.rollout.hf import HfRollout
from verl_lite.rollout.interface import Request, RolloutEngine, Sampling, generate
from verl_lite.rollout.trials import FastPaths
from verl_lite.rollout.vllm import VllmRollout
from verl_lite.workers.role import Role, phase


class Rollout(Role):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model, settings = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
        self._actor: Engine = WorkerDict.current()["actor"].engine
        self._tokenizer = load_tokenizer(model.tokenizer_path or model.path, model.trust_remote_code)
        self._engine: RolloutEngine
        context = config.max_sequence_length
        if settings.name == "vllm":
            self._engine = VllmRollout(model, settings, self.device, self.dtype, context)
        else:
            eager = settings.enforce_eager or self.device.type == "cpu"
            fast_paths = FastPaths(self.use_triton, not eager, None if eager else CudaGraphs())
            weights, packs = self._actor.named_weights(), self._actor.head.packs
            self._engine = HfRollout(model, settings, self.device, context, weights, packs, fast_paths)
            self._engine.sleep()

    @register(Dispatch.RANK_ZERO)
    def describe(self) -> list[str]:
        return self._engine.fast_paths if isinstance(self._engine, HfRollout) else []

    @register()
    def update_weights(self, version: int) -> None:
        self._engine.load_weights(self._actor.named_weights(), version)

    @phase
    def generate(self, batch: Batch, sampling: Sampling) -> Batch:
        """The text is decoded here, on all ranks at once. The driver would take a second for a million tokens."""
        rows = enumerate(zip(batch["prompt_ids"], batch["seed"].tolist(), strict=True))
        done = generate(self._engine, [Request(row, prompt, sampling, seed) for row, (prompt, seed) in rows])
        texts = [self._tokenizer.decode(one.tokens.tolist(), skip_special_tokens=True) for one in done]
        return Batch(
            {
                "response_ids": Ragged.from_rows((one.tokens for one in done), np.int32),
                "rollout_log_probs": Ragged.from_rows((one.log_probs for one in done), np.float32),
                "finish_reason": np.array([one.finish_reason for one in done], object),
                "output": np.array(texts, object),
            }
        )

    @register()
    def sleep(self) -> None:
        if self.config.actor_rollout_ref.rollout.free_cache_engine:
            self._engine.sleep()
