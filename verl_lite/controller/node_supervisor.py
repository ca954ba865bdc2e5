"""Runs a supervisor on each other node of the cluster, inside a Ray actor."""

import itertools
import logging
import socket
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_lite.supervisor.calls import Call, CallFailedError, ClosedError, Limits, Program, Session, SessionLostError
from verl_lite.supervisor.supervisor import Supervisor

log = logging.getLogger("verl_lite")
EXCHANGE_S = 0.02  # An exchange waits this long for a first answer, and a new call waits for the next exchange.


@dataclass(frozen=True)
class _Order:
    """A call as it travels. Calls and sessions are known by number."""

    number: int
    payload: Any
    session: int | None
    alone: bool
    ends_session: bool


@dataclass
class _News:
    new: list[_Order] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    progressed: list[int] = field(default_factory=list)


class _Host:
    """The actor. Its processes end with it, and Ray ends it with the driver."""

    def __init__(self, program: Program, limits: Limits, env: Mapping[str, str]) -> None:
        self._supervisor = Supervisor(program, limits, env)
        self._calls: dict[int, Call] = {}
        self._sessions: dict[int, Session] = {}
        self._ended: deque[_Order] = deque()
        self._has_answers = threading.Event()

    def exchange(self, news: _News) -> list[tuple[int, Any, bool]]:
        """For each call that has ended: its number, its result or error, and whether its session is lost."""
        for order in news.new:
            self._start(order)
        for number in self._calls.keys() & news.cancelled:
            self._calls[number].future.cancel()
        for number in self._calls.keys() & news.progressed:
            self._calls[number].has_progressed = True
        self._has_answers.wait(EXCHANGE_S)
        self._has_answers.clear()
        return [self._answer(self._ended.popleft()) for _ in range(len(self._ended))]

    def close(self) -> None:
        self._supervisor.close()

    def _start(self, order: _Order) -> None:
        session = None if order.session is None else self._sessions.setdefault(order.session, Session(order.alone))
        call = Call(order.payload, session, order.ends_session)
        self._calls[order.number] = call
        call.future.add_done_callback(partial(self._note_end, order))
        self._supervisor.submit([call])

    def _note_end(self, order: _Order, _: object) -> None:
        self._ended.append(order)
        self._has_answers.set()

    def _answer(self, order: _Order) -> tuple[int, Any, bool]:
        call = self._calls.pop(order.number)
        if order.ends_session and order.session is not None:
            del self._sessions[order.session]
        answer = None if call.future.cancelled() else call.future.exception() or call.future.result()
        if isinstance(answer, CallFailedError):
            answer.host = socket.gethostname()
        return order.number, answer, bool(call.session and call.session.is_lost)


class NodeSupervisor:
    """Takes calls as a `Supervisor` does. When its node is lost, so is every call, and `is_lost` says so."""

    def __init__(
        self, node: dict[str, Any], program: Program, limits: Limits, env: Mapping[str, str], timeout_s: float
    ) -> None:
        self.is_lost = False
        self._address = node["NodeManagerAddress"]
        self._timeout_s = timeout_s
        on_that_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._actor = (
            ray.remote(_Host).options(num_cpus=0, scheduling_strategy=on_that_node).remote(program, limits, env)
        )
        self._submitted: deque[Call] = deque()
        self._wake = threading.Event()
        self._is_closing = False
        # Only the thread touches these.
        self._under_way: dict[int, Call] = {}
        self._session_numbers: dict[Session, int] = {}
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._serve, name="node-supervisor", daemon=True)
        self._thread.start()

    def submit(self, calls: Iterable[Call]) -> None:
        self._submitted.extend(calls)
        self._wake.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(1)
        if ray.is_initialized():
            ray.kill(self._actor)

    def _serve(self) -> None:
        while not self._is_closing:
            if not (self._under_way or self._submitted):
                self._wake.wait()
            self._wake.clear()
            news = self._take_news()
            if not self.is_lost:
                self._exchange(news)
            if self.is_lost:
                self._lose_all()
        for call in [*self._under_way.values(), *self._submitted]:
            call.resolve(ClosedError())

    def _take_news(self) -> _News:
        news = _News()
        for _ in range(len(self._submitted)):
            call = self._submitted.popleft()
            number = next(self._numbers)
            self._under_way[number] = call
            session = self._session_numbers.setdefault(call.session, number) if call.session else None
            if call.session and call.ends_session:
                del self._session_numbers[call.session]
            alone = bool(call.session and call.session.alone)
            news.new.append(_Order(number, call.payload, session, alone, call.ends_session))
        for number, call in self._under_way.items():
            if call.future.cancelled():
                news.cancelled.append(number)
            if call.has_progressed:
                call.has_progressed = False
                news.progressed.append(number)
        return news

    def _exchange(self, news: _News) -> None:
        try:
            answers = ray.get(self._actor.exchange.remote(news), timeout=self._timeout_s)
        except Exception as error:  # Ray raises plain Exceptions too, when its head is gone.
            self.is_lost = True
            if not self._is_closing:
                cause = str(error).strip().partition("\n")[0]
                log.warning(f"Node {self._address} runs no more episodes, and its own start again elsewhere: {cause}")
            return
        for number, answer, session_is_lost in answers:
            call = self._under_way.pop(number)
            if call.session and session_is_lost:
                call.session.is_lost = True
            call.resolve(answer)

    def _lose_all(self) -> None:
        for call in self._under_way.values():
            if call.session:
                call.session.is_lost = True
            call.resolve(None if call.ends_session else SessionLostError())
        self._under_way.clear()


def other_nodes() -> list[dict[str, Any]]:
    if not ray.is_initialized():
        return []
    own = ray.get_runtime_context().get_node_id()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != own]


def own_address() -> str:
    """The address at which the other nodes reach the driver's."""
    return str(ray.util.get_node_ip_address())
