"""How the actor's weights reach a rollout: within its process, or broadcast in buckets to workers of its own."""

from collections.abc import Callable

from verl_lite.controller import Dispatch, WorkerDict, register
from verl_lite.models.weights import Weights
from verl_lite.workers.buckets import Buckets, TensorSpec, describe_tensors
from verl_lite.workers.link import Address, Link, open_store
from verl_lite.workers.role import Role

# A source gives the actor's present weights, one whole tensor at a time. Every rank must read them all.
WeightSource = Callable[[], Weights]


def from_this_process() -> Weights:
    return WorkerDict.current()["actor"].engine.named_weights()


def from_the_trainer() -> Weights:
    return WorkerDict.current()["weight_receiver"].receive()


class _LinkEnd(Role):
    def _buckets_for(self, specs: list[TensorSpec]) -> Buckets:
        megabytes = self.config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes
        return Buckets(specs, int(megabytes * 2**20), self.device)


class WeightSender(_LinkEnd):
    """All of the trainer's ranks gather each tensor, and rank 0 sends it.

    A lost rollout must not cost the trainer its state, so the link's errors are returned as text and not raised.
    """

    _link: Link | None = None

    @register(slow=True)
    def describe(self) -> list[TensorSpec]:
        return describe_tensors(from_this_process())

    @register(Dispatch.RANK_ZERO)
    def connect(self, address: Address, specs: list[TensorSpec]) -> str | None:
        if self._link:
            self._link.abort()
        self._link = None
        self._buckets = self._buckets_for(specs)
        try:
            self._link = Link(address, 0, 1 + self.plan.rollout.world_size, self.device)
        except RuntimeError as error:
            return str(error)
        return None

    @register()
    def send(self) -> str | None:
        weights = iter(from_this_process())
        problem = None
        link = self._link
        if link:
            for bucket in self._buckets.pack(weights):
                try:
                    link.broadcast(bucket)
                except RuntimeError as error:
                    link.abort()
                    self._link = None
                    problem = str(error)
                    break
        for _ in weights:  # The gathers go on to the end, or the ranks would fall out of step.
            pass
        return problem


class WeightReceiver(_LinkEnd):
    @register(Dispatch.RANK_ZERO)
    def listen(self) -> Address:
        self._store, address = open_store(WorkerDict.current().address)
        return address

    @register()
    def connect(self, address: Address, specs: list[TensorSpec]) -> None:
        self._buckets = self._buckets_for(specs)
        self._link = Link(address, 1 + WorkerDict.current().rank, 1 + self.plan.rollout.world_size, self.device)

    def receive(self) -> Weights:
        return self._buckets.unpack(self._link.broadcast)
