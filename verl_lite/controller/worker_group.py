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
from verl_lite.controller.dispatch import Dispatch, MethodSpec, scatter
from verl_lite.controller.placement import Node, Placement
from verl_lite.controller.watchdog.monitor import Monitor
from verl_lite.controller.watchdog.observations import Raised, Reply
from verl_lite.controller.watchdog.probe import NodeProbe, ProbeHandle
from verl_lite.controller.worker_dict import WorkerDict
from verl_lite.errors import Failure, RunFailedError
from verl_lite.progress import report_progress

log = logging.getLogger("verl_lite")
Role = TypeVar("Role")
WAIT_SLICE_S = 0.2
START_UP = MethodSpec(Dispatch.BROADCAST, slow=True)
CONNECTING = MethodSpec(Dispatch.BROADCAST, slow=False)


class RayWorkerGroup:
    """Builds each role on every rank, in order, inside one `torch.distributed` group.

        with RayWorkerGroup({"model": MyRole}, workers_per_node=2) as workers:
            results = workers["model"].my_method(batch)

    A role is a class, or a function of no arguments that builds one. A fault kills the group and raises `WorkerError`.
    A group that works `beside` another interrupts nobody when it fails, and may be called from another thread.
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
    ) -> None:
        self.world_size, self.name = nodes * workers_per_node, name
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
                self._probes, watchdog, self._describe, self._kill_workers, placement.head_answers, beside is None
            )
            cleanup.callback(self._monitor.close)
            self._form_process_group(placement.nodes, device)
            for role, factory in roles.items():
                self.add_role(role, factory)
            self._cleanup = cleanup.pop_all()

    def add_role(self, name: str, factory: Callable[[], Any], replicas: int = 1) -> None:
        """In a data-parallel call, `replicas` neighbouring ranks get the same rows."""
        if replicas < 1 or self.world_size % replicas:
            raise ValueError(f"replicas={replicas} does not divide the {self.world_size} workers")
        arguments = (name, cloudpickle.dumps(factory))
        self._methods[name] = self._call(None, "build", START_UP, arguments, {}, f"{name}.__init__")[0]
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
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, node.cpus // len(node.ranks)))
        variables = {
            **({"PYTHONPATH": os.environ["PYTHONPATH"]} if "PYTHONPATH" in os.environ else {}),
            **cluster.private_worker_env(),
            "OMP_NUM_THREADS": threads,
            **env,
            "RANK": str(rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": "0",
        }
        forwarded = {name: value for name, value in network.forwarded_variables().items() if name not in variables}
        actor_class = ray.remote(WorkerDict).options(
            num_cpus=0,
            num_gpus=int(device == "cuda"),
            scheduling_strategy=node.strategy,
            runtime_env={"env_vars": variables, "py_executable": probe.ask(NodeProbe.launcher, rank)},
        )
        return actor_class.remote(probe.folder, node.address, forwarded)

    def _form_process_group(self, nodes: list[Node], device: str) -> None:
        endpoints = self._call(None, "prepare", START_UP, (device,), {}, "start-up")
        rendezvous, address = None, nodes[0].address
        if len(nodes) > 1:
            on_rank_zero = MethodSpec(Dispatch.RANK_ZERO, slow=True)
            rendezvous = address, self._call(None, "open_rendezvous", on_rank_zero, (address,), {}, "start-up")
        try:
            self._call(None, "join_process_group", CONNECTING, (device, rendezvous), {}, "connecting")
        except RunFailedError as error:
            if error.failure.kind in ("raised", "stalled"):
                by_node = {node.ranks: endpoints[node.ranks[0]] for node in nodes}
                error.failure.message += f"\n{network.explain_bad_network(by_node, device)}"
            raise

    def _kill_workers(self) -> None:
        for actor in self._actors if ray.is_initialized() else ():
            ray.kill(actor)
        for probe in self._probes:
            probe.tell(NodeProbe.kill_workers)  # ray.kill takes seconds on a stopped or busy worker.

    def _call(
        self, role: str | None, method: str, spec: MethodSpec, args: tuple[Any, ...], kwargs: dict[str, Any], label: str
    ) -> Any:
        """The one place where the driver waits for workers."""
        self.raise_if_failed()
        split = scatter(spec.dispatch, args, self.world_size, self._replicas.get(role, 1))
        ranks = range(len(split.shares) * split.replicas)
        with self._monitor.watching(label, ranks, spec.slow) as call:
            shares = [(share, kwargs) for share in split.shares]
            sent = [ray.put(share) for share in shares] if split.replicas > 2 else shares
            pending = {
                self._actors[rank].execute.remote(role, method, sent[rank // split.replicas]): rank for rank in ranks
            }
            while pending or not self._monitor.confirms(call):
                for ref in _ready(list(pending)) if pending else ():
                    self._warn_once((reply := _fetch(ref)).warnings)
                    self._monitor.received(call, pending.pop(ref), reply)
                self._monitor.raise_if_ended()
                if self._owner in (None, threading.current_thread()):  # A call in the background would hide a stall.
                    report_progress()  # The monitor watches the workers, and this shows that the driver still waits.
        return split.gather([call.replies[rank].value for rank in ranks])

    def _warn_once(self, messages: tuple[str, ...]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                log.warning(message)


def _ready(refs: list[Any]) -> list[Any]:
    try:
        return ray.wait(refs, timeout=WAIT_SLICE_S)[0]
    except SystemError as error:  # Ray wraps what a signal handler raises while it waits.
        raise error.__cause__ or error from None


def _fetch(ref: Any) -> Reply:
    try:
        return ray.get(ref)
    except ray.exceptions.RayTaskError as error:  # The arguments or the result could not be pickled.
        return Reply(raised=Raised.now(repr(error.cause), str(error)))
    except ray.exceptions.RayError as error:
        return Reply(raised=Raised.now(str(error), "", by_ray=True))


class _RoleHandle:
    def __init__(self, group: RayWorkerGroup, role: str, methods: dict[str, MethodSpec]) -> None:
        self._group, self._role, self._methods = group, role, methods

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in self._methods:
            raise AttributeError(f"Role {self._role!r} has no @register method {method!r}, only {list(self._methods)}")
        spec, label = self._methods[method], f"{self._role}.{method}"
        return lambda *args, **kwargs: self._group._call(self._role, method, spec, args, kwargs, label)
