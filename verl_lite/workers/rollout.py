"""Generation, with weights that come straight from the actor in the same process."""

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.schema import Config
from verl_lite.controller import WorkerDict, register
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine.engine import Engine
from verl_lite.rollout.hf import HfRollout
from verl_lite.rollout.interface import RolloutEngine, Sampling
from verl_lite.rollout.vllm import VllmRollout
from verl_lite.workers.role import Role, phase


class Rollout(Role):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model, settings = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
        self._actor: Engine = WorkerDict.current()["actor"].engine
        self._tokenizer = load_tokenizer(model.tokenizer_path or model.path, model.trust_remote_code)
        self._engine: RolloutEngine
        if settings.name == "vllm":
            self._engine = VllmRollout(model, settings, self.device, self.dtype, config.max_sequence_length)
        else:
            head = self._actor.head
            self._engine = HfRollout(model, settings, self.device, head.kernel if head.packs else None)

    @register()
    def update_weights(self) -> None:
        self._engine.load_weights(self._actor.named_weights())

    @phase
    def generate(self, batch: Batch, sampling: Sampling) -> Batch:
        """The text is decoded here, on all ranks at once. The driver would take a second for a million tokens."""
        generated = self._engine.generate(batch, sampling)
        texts = [self._tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in generated["response_ids"]]
        return generated.with_columns(output=np.array(texts, object))

    @register()
    def sleep(self) -> None:
        if self.config.actor_rollout_ref.rollout.free_cache_engine:
            self._engine.sleep()
