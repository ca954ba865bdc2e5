"""A generative judge: its weights rest in shards like any frozen model's, and wake an engine on each rank."""

from verl_lite.config.plan import Plan
from verl_lite.config.roles import ModelConfig, RolloutConfig
from verl_lite.config.schema import Config
from verl_lite.controller import WorkerDict, register
from verl_lite.engine.heads import PolicyHead
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.workers.role import ModelRole
from verl_lite.workers.rollout import Rollout


class JudgeWeights(ModelRole):
    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        settings = config.reward.reward_model
        self.engine = self.build_engine(
            head=PolicyHead,
            source=settings.as_a_judge,
            fsdp=settings.fsdp,
            expert_parallel=settings.expert_parallel_size,
            towers="removed",
            processor=None,
        )


class JudgeRollout(Rollout):
    def __init__(self, config: Config, plan: Plan) -> None:
        self._weights = WorkerDict.current()["reward_model"].engine
        super().__init__(config, plan, self._weights.named_weights)

    @register(slow=True)
    def start_asleep(self, context: int) -> None:
        packs = not self._weights.why_not_packed
        fast_paths = FastPaths.wanted(self._settings, self.device, self.use_triton)
        self._engine = HfRollout(self._model, self._settings, self.device, context, self._source(), packs, fast_paths)
        self._engine.sleep()

    def _what_it_runs(self) -> tuple[ModelConfig, RolloutConfig, None]:
        settings = self.config.reward.reward_model
        return settings.as_a_judge, settings.rollout.engine, None
