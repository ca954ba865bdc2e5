"""Generation. The role keeps one engine, and works through its requests for as long as each call allows."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, register
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine import memory
from verl_lite.engine.loading import load_model_config
from verl_lite.rollout.graphs import CudaGraphs
from verl_lite.rollout.hf import HfRollout
from verl_lite.rollout.interface import Completion, Request, RolloutEngine, Sampling, generate
from verl_lite.rollout.pooled_decoder import PooledDecoder
from verl_lite.rollout.stop_strings import StopStrings
from verl_lite.rollout.trials import FastPaths
from verl_lite.rollout.vllm import VllmRollout
from verl_lite.workers.role import Role
from verl_lite.workers.sync import WeightSource

TRIAL_PROMPT_LENGTHS, TRIAL_TOKENS = (1, 2, 3, 5), 16


@dataclass(frozen=True)
class Orders:
    """What has changed for one engine since the last call."""

    added: list[Request]
    aborted: list[int]


class Rollout(Role):
    _engine: RolloutEngine

    def __init__(self, config: Config, plan: Plan, source: WeightSource) -> None:
        super().__init__(config, plan)
        self._model, self._settings = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
        if plan.rollout.is_separate:
            self._settings = self._settings.model_copy(update={"free_cache_engine": False})
        self._source, self._stop_tokens = source, set[int]()
        self._tokenizer = load_tokenizer(self._model.tokenizer_path or self._model.path, self._model.trust_remote_code)
        self._stop_strings = StopStrings(self._settings.stop, self._tokenizer) if self._settings.stop else None
        self._engine_ranks = None
        if (size := self._settings.tensor_model_parallel_size) > 1 and plan.rollout.answers_early:
            self._engine_ranks = dist.new_subgroups(size, backend="gloo")[0]

    @register(slow=True)
    def start(self, packs: bool, version: int) -> None:
        """Build the engine and load the weights. `packs` is false for a model that needs its own attention."""
        model, settings, context = self._model, self._settings, self.config.max_sequence_length
        if settings.name == "vllm":
            self._engine = VllmRollout(model, settings, self.device, self.dtype, context)
            self.update_weights(version)
        else:
            eager = settings.enforce_eager or self.device.type == "cpu"
            fast_paths = FastPaths(self.use_triton, not eager, None if eager else CudaGraphs())
            self._engine = HfRollout(model, settings, self.device, context, self._source(), packs, fast_paths, version)

    @register(Dispatch.RANK_ZERO)
    def describe(self) -> list[str]:
        engine = self._engine
        if not isinstance(engine, HfRollout):
            return []
        if not isinstance(engine.decoder, PooledDecoder):
            return engine.fast_paths
        return [f"{engine.decoder.prefill_kernel.__name__} in prefill", *engine.fast_paths]

    @register()
    def update_weights(self, version: int) -> None:
        self._engine.load_weights(self._source(), version)

    @register(slow=True)
    def sample_trial(self) -> Batch:
        """A few responses to fixed prompts, whose log-probs the trainer must agree with."""
        context, vocabulary = (
            self.config.max_sequence_length,
            load_model_config(self._model).get_text_config().vocab_size,
        )
        lengths = [max(1, min(length, context // 3)) for length in TRIAL_PROMPT_LENGTHS]
        prompts = [np.random.default_rng(row).integers(vocabulary, size=length) for row, length in enumerate(lengths)]
        sampling = Sampling(min(TRIAL_TOKENS, context - max(lengths)))
        done = generate(self._engine, [Request(row, prompt, sampling, row) for row, prompt in enumerate(prompts)])
        return _as_batch(done).with_columns(prompt_ids=Ragged.from_rows(prompts, np.int32))

    @register(Dispatch.SCATTER)
    def generate(self, orders: Orders, seconds: float) -> Batch:
        """The completions so far. Their text is decoded here, as the driver would take a second a million tokens."""
        memory.reset_peak(self.device)
        start, done = time.perf_counter(), list[Completion]()
        self._engine.add(orders.added)
        self._stop_tokens.update(*(request.sampling.stop_tokens for request in orders.added))
        self._engine.abort(orders.aborted)
        if self._stop_strings:
            self._stop_strings.forget(orders.aborted)
        while self._engine.unfinished:
            done += self._stop_strings.step(self._engine) if self._stop_strings else self._engine.step()
            if math.isfinite(seconds) and self._engine_agrees(time.perf_counter() - start > seconds):
                break
        batch = _as_batch(done).with_columns(output=np.array([self._decode(one) for one in done], object))
        usage = {"seconds": time.perf_counter() - start, "peak_memory_gb": memory.peak_gib(self.device)}
        return Batch(batch.columns, usage)

    @register()
    def sleep(self) -> None:
        if self._settings.free_cache_engine:
            self._engine.sleep()

    def _engine_agrees(self, time_is_up: bool) -> bool:
        """The ranks of a tensor-parallel engine must stop after the same step, whatever their clocks say."""
        if self._engine_ranks is None:
            return time_is_up
        dist.all_reduce(votes := torch.tensor([int(time_is_up)]), group=self._engine_ranks)
        return bool(votes)

    def _decode(self, completion: Completion) -> str:
        if not self.config.reward.keep_special_tokens:
            return self._tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)
        tokens = completion.tokens[:-1] if completion.tokens[-1] in self._stop_tokens else completion.tokens
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


def _as_batch(completions: list[Completion]) -> Batch:
    return Batch(
        {
            "request": np.array([one.id for one in completions], np.int64),
            "response_ids": Ragged.from_rows((one.tokens for one in completions), np.int32),
            "log_probs": Ragged.from_rows((one.log_probs for one in completions), np.float32),
            "versions": Ragged.from_rows((one.versions for one in completions), np.int32),
            "finish_reason": np.array([one.finish_reason for one in completions], object),
        }
    )
