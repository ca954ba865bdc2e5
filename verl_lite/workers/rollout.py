"""Generation, with weights that come straight from the actor in the same process."""

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.schema import Config
from verl_lite.controller import Dispatch, WorkerDict, register
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine.engine import Engine
from verl_lite.rollout.graphs import CudaGraphs
from verl_lite.rollout.hf import HfRollout
from verl_lite.rollout.interface import Completion, Request, RolloutEngine, Sampling, generate
from verl_lite.rollout.pooled_decoder import PooledDecoder
from verl_lite.rollout.trials import FastPaths
from verl_lite.rollout.vllm import VllmRollout
from verl_lite.workers.role import Role, phase

TRIAL_PROMPT_LENGTHS, TRIAL_TOKENS = (1, 2, 3, 5), 16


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
        engine = self._engine
        if not (isinstance(engine, HfRollout) and isinstance(engine.decoder, PooledDecoder)):
            return []
        return [f"{engine.decoder.prefill_kernel.__name__} in prefill", *engine.fast_paths]

    @register()
    def update_weights(self, version: int) -> None:
        self._engine.load_weights(self._actor.named_weights(), version)

    @register(slow=True)
    def gap_to_actor(self) -> float:
        """How far the log-probs of a few samples are from the actor's, as a share of their spread."""
        context, vocabulary = self.config.max_sequence_length, self._actor.head.model.config.vocab_size
        lengths = [max(1, min(length, context // 3)) for length in TRIAL_PROMPT_LENGTHS]
        prompts = [np.random.default_rng(row).integers(vocabulary, size=length) for row, length in enumerate(lengths)]
        sampling = Sampling(min(TRIAL_TOKENS, context - max(lengths)))
        self.update_weights(version=0)
        done = generate(self._engine, [Request(row, prompt, sampling, row) for row, prompt in enumerate(prompts)])
        self.sleep()
        columns = {"prompt_ids": prompts, "response_ids": [one.tokens for one in done]}
        batch = Batch({name: Ragged.from_rows(rows, np.int32) for name, rows in columns.items()})
        batch = batch.with_columns(group=np.arange(len(batch)))
        expected = self._actor.forward(batch, PassPlan(max_rows=len(batch)))["log_probs"].values
        return float(
            np.abs(np.concatenate([one.log_probs for one in done]) - expected).mean() / (expected.std() + 0.05)
        )

    @phase
    def generate(self, batch: Batch, sampling: Sampling) -> Batch:
        """The text is decoded here, on all ranks at once. The driver would take a second for a million tokens."""
        rows = enumerate(zip(batch["prompt_ids"], batch["seed"].tolist(), strict=True))
        done = generate(self._engine, [Request(row, prompt, sampling, seed) for row, (prompt, seed) in rows])
        texts = [self._decode(one) for one in done]
        return Batch(
            {
                "response_ids": Ragged.from_rows((one.tokens for one in done), np.int32),
                "rollout_log_probs": Ragged.from_rows((one.log_probs for one in done), np.float32),
                "finish_reason": np.array([one.finish_reason for one in done], object),
                "output": np.array(texts, object),
            }
        )

    def _decode(self, completion: Completion) -> str:
        if not self.config.reward.keep_special_tokens:
            return self._tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)
        tokens = completion.tokens[:-1] if completion.finish_reason == "stop" else completion.tokens
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)

    @register()
    def sleep(self) -> None:
        if self.config.actor_rollout_ref.rollout.free_cache_engine:
            self._engine.sleep()
