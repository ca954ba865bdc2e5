"""The driver's handle on a group of workers."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar, cast

import ray
from ray import cloudpickle

from verl_lite.config.schema import WatchdogConfig
from verl_lite.controller import cluster, network
from verl_lite.controller.dispatch import Dealer, Dispatch, MethodSpec, scatter
from verl_lite.controller.placement import Node, Placement
from verl_lite.controller.watchdog.monitor import Call, Monitor
from verl_lite.controller.watchdog.observations import Raised, Reply
from verl_lite.controller.watchdog.probe import NodeProbe, ProbeHandle
from verl_lite.controller.worker_dict import WorkerDict
from verl_lite.errors import Failure, RunFailedError
from verl_lite.utils.progress import report_progress

log = logging.getLogger("verl_lite")
Role = TypeVar("Role")
WAIT_SLICE_S = 0.2
DEALING_SLICE_S = 0.02
START_UP = MethodSpec(Dispatch.BROADCAST, slow=True)
CONNECTING = MethodSpec(Dispatch.BROADCAST, slow=False)


class RayWorkerGroup:
    """Builds each role on every rank, in order, inside one `torch.distributed` group.

        with RayWorkerGroup({"model": MyRole}, workers_per_node=2) as workers:
            results = workers["model"].my_method(batch)

    A role is a class, or a function of no arguments that builds one. A fault kills the group and raises `WorkerError`.
    A group that works `beside` another interrupts nobody when it fails, and may be called from another thread.
    Each worker calls `set_up` first of all, before it touches its device.
    """

    def __init__(
        self,
        roles: Mapping[str, Callable[[], Any]],
        *,
        workers_per_node: int = 1,
        nodes: int = 1,
        device: str = "cpu",
        watchdog: WatchdogConfig | None = None,
        env: Mapping[str, str] | None = None,
        name: str | None = None,
        beside: "RayWorkerGroup | None" = None,
        set_up: Callable[[], None] | None = None,
    ) -> None:
        self.world_size = nodes * workers_per_node
        self.name = name
        self.step: int | None = None
        self._owner = threading.current_thread() if beside else None
        if min(nodes, workers_per_node) < 1 or device not in ("cpu", "cuda"):
            raise ValueError(f"Cannot start {nodes} x {workers_per_node} workers on device {device!r}")
        self._replicas: dict[str | None, int] = {}
        self._methods: dict[str, dict[str, MethodSpec]] = {}
        self._warned: set[str] = set()
        self._is_undisturbed = False
        self._held: RunFailedError | None = None
        watchdog = watchdog or WatchdogConfig()
        cluster.connect(nodes)
        with ExitStack() as cleanup:
            taken = beside._nodes if beside else None
            placement = Placement(nodes, workers_per_node, device, watchdog.cluster_timeout_s, taken)
            self._nodes: list[Node] = placement.nodes
            cleanup.callback(placement.release)

            self._probes = [cleanup.enter_context(ProbeHandle(node, watchdog)) for node in placement.nodes]
            self._actors = [
                self._spawn(rank, node, probe, device, env or {})
                for node, probe in zip(placement.nodes, self._probes, strict=True)
                for rank in node.ranks
            ]
            self._monitor = Monitor(
                self._probes,
                watchdog,
                describe=self._describe,
                kill_workers=self._kill_workers,
                head_answers=placement.head_answers,
                interrupts=beside is None,
            )
            cleanup.callback(self._monitor.close)

            self._form_process_group(placement.nodes, device, set_up)
            for role, factory in roles.items():
                self.add_role(role, factory)
            self._cleanup = cleanup.pop_all()

    def add_role(self, name: str, factory: Callable[[], Any], replicas: int = 1) -> None:
        """In a data-parallel call, `replicas` neighbouring ranks get the same rows."""
        if replicas < 1 or self.world_size % replicas:
            raise ValueError(f"replicas={replicas} does not divide the {self.world_size} workers")
        arguments = (name, cloudpickle.dumps(factory))
        methods_by_rank = self._call(None, "build", START_UP, arguments, {}, f"{name}.__init__")
        self._methods[name] = methods_by_rank[0]
        self._replicas[name] = replicas

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the workers without waiting for their methods."""
        self._cleanup.close()

    @property
    def closed(self) -> bool:
        """True after `close`, or after a failure."""
        return self._monitor.ended

    def __getitem__(self, role: str) -> Any:
        """An object with the role's registered methods."""
        return _RoleHandle(self, role, self._methods[role])

    def role(self, name: str, kind: type[Role]) -> Role:
        """As `group[name]`, but a type checker sees the methods of `kind`. See `gathered` and `scattered`."""
        return cast(kind, self[name])  # type: ignore[valid-type]

    def deal(self, role: str, method: str, dealer: Dealer) -> None:
        """Calls each set of replicas apart, and again while `dealer` has work for it, until none is busy."""
        self.raise_if_failed()
        replicas = self._replicas[role]
        ranks_of = [range(first, first + replicas) for first in range(0, self.world_size, replicas)]
        with self._monitor.watching(f"{role}.{method}", range(self.world_size), slow=False) as call:
            pending: dict[Any, int] = {}
            busy: set[int] = set()
            shares = dealer.first_shares()
            while shares or pending or not self._monitor.confirms(call):
                for index, share in shares.items():
                    busy.add(index)
                    self._monitor.called_again(call, ranks_of[index])
                    for rank in ranks_of[index]:
                        pending[self._actors[rank].execute.remote(role, method, (share, {}))] = rank
                self._receive(call, pending, DEALING_SLICE_S)
                for index in sorted(busy):
                    replies = [call.replies.get(rank) for rank in ranks_of[index]]
                    if all(reply and not reply.raised for reply in replies):
                        busy.remove(index)
                        dealer.collect(index, call.replies[ranks_of[index][0]].value)
                shares = dealer.more_shares() if pending else {}

    def describe_workers(self) -> list[dict[str, Any]]:
        return [
            {"rank": rank, "host": probe.host, "pid": pid}
            for probe in self._probes
            for rank, pid in probe.ask(NodeProbe.pids).items()
        ]

    def hosts_missing(self, path: str) -> list[str]:
        """The nodes on which `path` does not exist."""
        return [probe.label for probe in self._probes if not probe.ask(NodeProbe.sees, path)]

    def fail(self, error: RunFailedError) -> None:
        """From any thread: kill the workers, and raise this error in the driver at once."""
        if self._is_undisturbed:
            self._held = self._held or error
        else:
            self._monitor.fail(error)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """In this block, `fail` waits for the group's next use. A failure elsewhere then costs no checkpoint."""
        self._is_undisturbed = True
        try:
            yield
        finally:
            self._is_undisturbed = False

    def raise_if_failed(self) -> None:
        if self._held and not self._is_undisturbed:
            self._monitor.fail(self._held)
        self._monitor.raise_if_failed()

    def on_failure(self, listener: Callable[[RunFailedError], None]) -> None:
        """The listener runs on the watchdog's thread, before any call raises the error."""
        self._monitor.on_failure = listener

    def _describe(self, failure: Failure) -> None:
        if failure.group is None:  # Otherwise another group has passed its failure on.
            failure.step = self.step
            failure.group = self.name if failure.kind not in ("reward", "tool") else None

    def _spawn(self, rank: int, node: Node, probe: ProbeHandle, device: str, env: Mapping[str, str]) -> Any:
        variables = self._worker_variables(rank, node, env)
        forwarded = {name: value for name, value in network.forwarded_variables().items() if name not in variables}
        actor_class = ray.remote(WorkerDict).options(
            num_cpus=0,
            num_gpus=1 if device == "cuda" else 0,
            scheduling_strategy=node.strategy,
            runtime_env={"env_vars": variables, "py_executable": probe.ask(NodeProbe.launcher, rank)},
        )
        return actor_class.remote(probe.folder, node.address, forwarded)

    def _worker_variables(self, rank: int, node: Node, env: Mapping[str, str]) -> dict[str, str]:
        """A worker's environment. The caller's `env` overrides our defaults, but not the rank's place in the group."""
        variables = {}
        if "PYTHONPATH" in os.environ:
            variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
        variables.update(cluster.private_worker_env())
        cores_per_rank = max(1, node.cpus // len(node.ranks))
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(cores_per_rank)
        variables.update(env)
        variables["RANK"] = str(rank)
        variables["WORLD_SIZE"] = str(self.world_size)
        variables["LOCAL_RANK"] = "0"
        return variables

    def _form_process_group(self, nodes: list[Node], device: str, set_up: Callable[[], None] | None) -> None:
        endpoints = self._call(None, "prepare", START_UP, (device, cloudpickle.dumps(set_up)), {}, "start-up")
        rendezvous = None
        if len(nodes) > 1:
            address = nodes[0].address
            on_rank_zero = MethodSpec(Dispatch.RANK_ZERO, slow=True)
            port = self._call(None, "open_rendezvous", on_rank_zero, (address,), {}, "start-up")
            rendezvous = (address, port)
        try:
            self._call(None, "join_process_group", CONNECTING, (device, rendezvous), {}, "connecting")
        except RunFailedError as error:
            if error.failure.kind in ("raised", "stalled"):
                by_node = {node.ranks: endpoints[node.ranks[0]] for node in nodes}
                error.failure.message += f"\n{network.explain_bad_network(by_node, device)}"
            raise

    def _kill_workers(self) -> None:
        if ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
        for probe in self._probes:
            probe.tell(NodeProbe.kill_workers)  # ray.kill takes seconds on a stopped or busy worker.

    def _call(
        self, role: str | None, method: str, spec: MethodSpec, args: tuple[Any, ...], kwargs: dict[str, Any], label: str
    ) -> Any:
        self.raise_if_failed()
        split = scatter(spec.dispatch, args, self.world_size, self._replicas.get(role, 1))
        ranks = range(len(split.shares) * split.replicas)
        with self._monitor.watching(label, ranks, spec.slow) as call:
            shares: list[Any] = [(share, kwargs) for share in split.shares]
            if split.replicas > 2:  # A share that goes to many ranks is serialized only once.
                shares = [ray.put(share) for share in shares]
            pending = {}
            for rank in ranks:
                ref = self._actors[rank].execute.remote(role, method, shares[rank // split.replicas])
                pending[ref] = rank

            while pending or not self._monitor.confirms(call):
                self._receive(call, pending, WAIT_SLICE_S)
        return split.gather([call.replies[rank].value for rank in ranks])

    def _receive(self, call: Call, pending: dict[Any, int], seconds: float) -> None:
        """The one place where the driver waits for workers. `pending` has the rank of each open request."""
        for ref in _ready(list(pending), seconds):
            reply = _fetch(ref)
            self._warn_once(reply.warnings)
            self._monitor.received(call, pending.pop(ref), reply)
        self._monitor.raise_if_ended()
        if self._owner in (None, threading.current_thread()):  # A call in the background would hide a stall.
            report_progress()  # The monitor watches the workers, and this shows that the driver still waits.

    def _warn_once(self, messages: tuple[str, ...]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                log.warning(message)


def _ready(refs: list[Any], seconds: float) -> list[Any]:
    """The calls that have been answered, after a short wait for the first."""
    if not refs:
        return []
    try:
        ready, _ = ray.wait(refs, timeout=seconds)
    except SystemError as error:  # Ray wraps what a signal handler raises while it waits.
        raise error.__cause__ or error from None
    return ready


def _fetch(ref: Any) -> Reply:
    try:
        return ray.get(ref)
    except ray.exceptions.RayTaskError as error:  # The arguments or the result could not be pickled.
        return Reply(raised=Raised.now(repr(error.cause), str(error)))
    except ray.exceptions.RayError as error:
        return Reply(raised=Raised.now(str(error), "", by_ray=True))


class _RoleHandle:
    """Stands for one role on the driver. Calling one of its methods calls that method on the ranks."""

    def __init__(self, group: RayWorkerGroup, role: str, methods: dict[str, MethodSpec]) -> None:
        self._group = group
        self._role = role
        self._methods = methods

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in self._methods:
            raise AttributeError(f"Role {self._role!r} has no @register method {method!r}, only {list(self._methods)}")
        spec = self._methods[method]
        label = f"{self._role}.{method}"
        return lambda *args, **kwargs: self._group._call(self._role, method, spec, args, kwargs, label)
