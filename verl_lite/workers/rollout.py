"""Generation. The role keeps one engine, and works through its requests for as long as each call allows."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from verl_lite.batch import Batch, Context, Ragged
from verl_lite.batch.batch import media_column
from verl_lite.config.plan import Plan
from verl_lite.config.roles import ModelConfig, RolloutConfig
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, register
from verl_lite.data.processor import Processor, processor_of
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.devices import memory
from verl_lite.devices.meshes import meshes
from verl_lite.models.loading import load_model_config
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.hf.pooled_decoder import PooledDecoder
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.rollout.interface import KEPT_IDS, Completion, Request, RolloutEngine, Sampling, generate
from verl_lite.rollout.stop_strings import StopStrings
from verl_lite.rollout.vllm.engine import VllmRollout
from verl_lite.workers.records import Records
from verl_lite.workers.role import Role
from verl_lite.workers.sync import WeightSource

TRIAL_PROMPT_LENGTHS = (1, 2, 3, 5)
TRIAL_TOKENS = 16


@dataclass(frozen=True)
class EngineOrders:
    """What has changed for one engine since the last call."""

    added: list[Request]
    aborted: list[int]


class Rollout(Role):
    _engine: RolloutEngine

    def __init__(self, config: Config, plan: Plan, source: WeightSource) -> None:
        super().__init__(config, plan)
        self._model, self._settings, self._processor = self._what_it_runs()
        self._source = source
        self._stop_tokens: set[int] = set()
        self._tokenizer = load_tokenizer(self._model.tokenizer_path or self._model.path, self._model.trust_remote_code)
        self._known_tokens = max(self._tokenizer.get_vocab().values()) + 1  # The model's vocabulary may be larger.
        self._stop_strings = StopStrings(self._tokenizer)
        self._engine_ranks = None
        size = self._settings.tensor_model_parallel_size
        if size > 1 and plan.rollout.answers_early:
            self._engine_ranks = meshes.neighbours(size, "gloo")

    def _what_it_runs(self) -> tuple[ModelConfig, RolloutConfig, Processor | None]:
        roles = self.config.actor_rollout_ref
        settings = roles.rollout.standalone() if self.plan.rollout.is_separate else roles.rollout
        return roles.model, settings, processor_of(self.config)

    @register(slow=True)
    def start(self, packs: bool, version: int) -> None:
        """Build the engine and load the weights. `packs` is false for a model that needs its own attention."""
        model = self._model
        settings = self._settings
        context = self.config.max_sequence_length
        is_replayed = self.config.actor_rollout_ref.actor.router_replay.mode == "R3"
        records_routes = is_replayed and not self.config.trainer.val_only
        if settings.name == "vllm":
            self._engine = VllmRollout(
                model, settings, self.device, self.dtype, context, self._processor, records_routes
            )
            self.update_weights(version)
        else:
            fast_paths = FastPaths.wanted(settings, self.device, self.use_triton)
            weights = self._source()
            self._engine = HfRollout(
                model,
                settings,
                self.device,
                context,
                weights,
                packs,
                fast_paths,
                version,
                self._processor,
                records_routes,
            )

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
        """A few responses to fixed prompts, whose log-probs the trainer must agree with, and the weights' census."""
        context = self.config.max_sequence_length
        vocabulary = load_model_config(self._model).get_text_config().vocab_size
        lengths = [max(1, min(length, context // 3)) for length in TRIAL_PROMPT_LENGTHS]
        prompts = [
            Context(np.random.default_rng(row).integers(vocabulary, size=length)) for row, length in enumerate(lengths)
        ]
        sampling = Sampling(min(TRIAL_TOKENS, context - max(lengths)))
        if self._processor:
            with_a_picture, _ = self._processor.trial()
            if len(with_a_picture) + sampling.max_tokens <= context:
                prompts.append(with_a_picture)
        done = generate(self._engine, [Request(row, prompt, sampling, row) for row, prompt in enumerate(prompts)])
        samples = _as_batch(done).with_columns(
            prompt_ids=Ragged.from_rows((prompt.tokens for prompt in prompts), np.int32),
            media=media_column([prompt.media for prompt in prompts]),
        )
        return Batch(samples.columns, {"census": self._engine.census()})

    @register(Dispatch.SCATTER)
    def generate(self, orders: EngineOrders, seconds: float) -> Batch:
        """The completions so far. Their text is decoded here, as the driver would take a second a million tokens."""
        memory.reset_peak(self.device)
        start = time.perf_counter()
        counted_before = self._counters()
        done: list[Completion] = []
        self._engine.add(orders.added)
        self._stop_tokens.update(*(request.sampling.stop_tokens for request in orders.added))
        self._engine.abort(orders.aborted)
        self._stop_strings.watch(orders.added)
        self._stop_strings.forget(orders.aborted)
        while self._engine.unfinished:
            done += self._stop_strings.step(self._engine)
            if math.isfinite(seconds) and self._engine_agrees(time.perf_counter() - start > seconds):
                break
        batch = _as_batch(done, self.plan.rollout.is_separate).with_columns(
            output=np.array([self._decode(one) for one in done], object)
        )
        usage = {
            "seconds": time.perf_counter() - start,
            "peak_memory_gb": memory.peak_gib(self.device),
            "unknown_tokens": int(np.count_nonzero(batch["response_ids"].values >= self._known_tokens)),
            "counters": self._counters() - counted_before,
        }
        return Batch(batch.columns, usage)

    @register()
    def sleep(self) -> None:
        if self._settings.free_cache_engine:
            self._engine.sleep()

    def _counters(self) -> Counter[str]:
        return self._engine.counters() if isinstance(self._engine, HfRollout) else Counter()

    def _engine_agrees(self, time_is_up: bool) -> bool:
        """The ranks of a tensor-parallel engine must stop after the same step, whatever their clocks say."""
        if self._engine_ranks is None:
            return time_is_up
        votes = torch.tensor([int(time_is_up)])
        dist.all_reduce(votes, group=self._engine_ranks)
        return bool(votes)

    def _decode(self, completion: Completion) -> str:
        if not self.config.reward.keep_special_tokens:
            return self._tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)
        tokens = completion.tokens[:-1] if completion.tokens[-1] in self._stop_tokens else completion.tokens
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


def _as_batch(completions: list[Completion], may_be_replaced: bool = False) -> Batch:
    """The per-token columns of the completions keep their names."""
    columns: dict[str, Any] = {
        "request": np.array([one.id for one in completions], np.int64),
        "finish_reason": np.array([one.finish_reason for one in completions], object),
        "response_ids": Ragged.from_rows((one.tokens for one in completions), np.int32),
    }
    names = dict.fromkeys(name for one in completions for name in one.columns if name != KEPT_IDS)
    for name in names:
        # A request for validation lacks some columns, and its row is then empty.
        empty = next(one.columns[name][:0] for one in completions if name in one.columns)
        columns[name] = Ragged.from_rows(one.columns.get(name, empty) for one in completions)
    columns["records"] = np.fromiter((Records.of(one, may_be_replaced) for one in completions), object)
    return Batch(columns)


def completions_in(result: Batch) -> Iterator[tuple[Completion, str]]:
    """On the driver: each completion in a result of `Rollout.generate`, with its text."""
    per_token = {name: column.rows for name, column in result.columns.items() if isinstance(column, Ragged)}
    tokens = per_token.pop("response_ids")
    reasons = result["finish_reason"]
    texts = result["output"]
    records = result["records"]
    for row, request_id in enumerate(result["request"].tolist()):
        columns = {name: rows[row] for name, rows in per_token.items() if len(rows[row])}
        yield Completion(request_id, tokens[row], columns, reasons[row], records=records[row]), texts[row]
