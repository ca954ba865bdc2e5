"""The driver's side of the rollout. `colocated.py` and `separate.py` are its two forms."""

import math
from abc import ABC, abstractmethod
from functools import partial

from verl_lite.batch import Batch
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.episodes.router import RequestRouter
from verl_lite.episodes.turn_dealer import TurnDealer
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.rollout import Rollout
from verl_lite.workers.sync import WeightSource

# With prompts ahead, the engines report back this often. It bounds the wait for a weight sync.
CALL_S = 0.5
# A turn that has ended waits no longer than this for the others.
TURN_CALL_S = 0.2


class RolloutWorkers(ABC):
    """Keeps the engines at work on the router's requests, with the right weights.

    A `version` is that of the trainer's weights: the number of steps that it has finished.
    """

    role: Rollout

    def __init__(self, config: Config, plan: Plan) -> None:
        self._config = config
        self._plan = plan
        self.router = RequestRouter(plan.rollout.engines)

    @abstractmethod
    def start(self, workers: RayWorkerGroup, packs: bool, version: int) -> list[Batch]:
        """Build the engines on these workers. Returns each rank's trial samples, after a sync like any step's."""

    @abstractmethod
    def sync_if_due(self, version: int, metrics: StepMetrics, at_once: bool = False) -> int:
        """Returns the version that will sample the next tokens, which may be older than the trainer's."""

    @abstractmethod
    def generate(self, version: int, metrics: StepMetrics) -> bool:
        """The trainer is waiting for episodes. Returns whether this call has used that time."""

    @abstractmethod
    def make_way(self, metrics: StepMetrics) -> None:
        """The trainer is going to use its devices."""

    @abstractmethod
    def close(self) -> None: ...

    def _add_role(self, workers: RayWorkerGroup, source: WeightSource) -> None:
        ranks_an_engine = self._config.actor_rollout_ref.rollout.tensor_model_parallel_size
        workers.add_role("rollout", partial(Rollout, self._config, self._plan, source), ranks_an_engine)
        self._workers = workers
        self.role = workers.role("rollout", Rollout)

    def _decode_for_a_while(self) -> None:
        plan = self._plan.rollout
        if plan.has_turns and plan.engines > 1:
            dealer = TurnDealer(self.router, TURN_CALL_S, self._config.watchdog.stall_timeout_s / 10)
            self._workers.deal("rollout", "generate", dealer)
            self.router.usage.add(dealer.results)
        elif plan.has_turns:
            self.router.advance(self.role, TURN_CALL_S)
        else:
            self.router.advance(self.role, CALL_S if plan.answers_early else math.inf)
