"""Hands calls to a pool of processes, and decides whose fault it is when one hangs or dies."""

import contextlib
import itertools
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from verl_lite.supervisor.calls import (
    Call,
    CallFailedError,
    ClosedError,
    Limits,
    Program,
    Session,
    SessionLostError,
    UnusableProgramError,
)
from verl_lite.supervisor.process import UserProcess

IMPORT_TIMEOUT_S = 120.0
TICK_S = 0.05
LONGEST_TICK_S = 0.5  # A longer one means that the driver was suspended, which is not the user's fault.

log = logging.getLogger("verl_lite")


class Supervisor:
    """Processes start when they are first needed and stay until `close`. Calls share them, the oldest first.

    supervisor.submit([call := Call(arguments)])
    call.future.result()  # The program's answer, or one of the errors in calls.py.
    """

    def __init__(self, program: Program, limits: Limits, env: Mapping[str, str] | None = None) -> None:
        self._program, self._limits, self._env = program, limits, {**os.environ, **env} if env else None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size, self._ids = min(limits.processes, cores), itertools.count()
        # While there are calls, one thread serves them, and it alone touches the processes and the queues.
        self._processes: list[UserProcess] = []
        self._home_of: dict[Session, UserProcess] = {}
        self._under_way: dict[int, Call] = {}
        self._free, self._pinned, self._lone, self._asking, self._delayed = (deque[Call]() for _ in range(5))
        self._server: threading.Thread | None = None
        self._lock, self._closing = threading.Lock(), False
        self._abort_with: Exception | None = None
        self._submitted: list[Call] = []
        self._alarm: tuple[socket.socket, socket.socket]

    def facts(self) -> Future[Any]:
        """What the program said of itself when a process had loaded it."""
        self.submit([call := Call(None)])
        return call.future

    def submit(self, calls: Iterable[Call]) -> None:
        with self._lock:
            is_awake = bool(self._submitted)
            self._submitted += calls
            if self._server is None:
                self._alarm = socket.socketpair()
                self._server = threading.Thread(target=self._serve, name="supervisor", daemon=True)
                self._server.start()
            elif not is_awake:
                self._alarm[1].send(b"!")

    def abort(self, error: Exception) -> Future[Any]:
        """Kill the processes, and then fail every call with this error. A call's callback may ask for that."""
        self._abort_with = self._abort_with or error
        return self.facts()

    def close(self) -> None:
        """Kill the processes and fail every call in flight. A later call starts new processes."""
        self._closing = True
        if server := self._server:
            server.join()
        self._retire(self._processes)
        self._closing = False

    def _serve(self) -> None:
        self._retire(process for process in self._processes if process.has_ended or process.is_spent)
        while self._accept():
            try:
                if self._closing:
                    raise ClosedError
                if self._abort_with and self._asking:
                    raise self._abort_with
                self._hand_out()
                self._wait()
                for process in list(self._processes):
                    self._attend(process)
            except Exception as error:
                self._fail_all(error)

    def _accept(self) -> bool:
        """Returns whether there is any call. If not, the next submit starts another thread."""
        with self._lock:
            with contextlib.suppress(BlockingIOError):
                self._alarm[0].recv(1 << 10, socket.MSG_DONTWAIT)
            for call in self._submitted:
                self._queue_of(call).append(call)
            self._submitted.clear()
            if self._under_way or any(self._queues):
                return True
            self._server = None
            for end in self._alarm:
                end.close()
            return False

    @property
    def _queues(self) -> tuple[deque[Call], ...]:
        return self._free, self._pinned, self._lone, self._asking, self._delayed

    def _queue_of(self, call: Call) -> deque[Call]:
        if call.payload is None:
            return self._asking
        if call.not_before and call.not_before > time.monotonic():
            return self._delayed
        if call.session and (call.session.is_lost or call.ends_session or call.session in self._home_of):
            return self._pinned
        return self._lone if call.alone or (call.session and call.session.alone) else self._free

    def _hand_out(self) -> None:
        # A delay may be over, and another call of the same session may have got a process.
        for queue in (self._delayed, self._lone):
            for _ in range(len(queue)):
                self._queue_of(queue[0]).append(queue.popleft())
        self._hand_out_pinned()
        self._hand_out_lone()
        shared = [process for process in self._processes if not (process.is_private or process.abandoned)]
        if self._free or self._asking:
            wanted = min(self._size, len(self._free) + len(self._under_way))
            shared += [self._start(is_private=False) for _ in range(max(1, wanted) - len(shared))]
        for process in sorted(shared, key=lambda process: len(process.seconds) + len(process.sessions)):
            while process.ready and self._asking:
                self._asking.popleft().resolve(process.facts)
            # Shares shrink as the queue does: few round trips, and the processes still finish together.
            room = self._limits.calls_in_a_process - len(process.seconds) if process.takes_calls else 0
            share = min(room, self._room, len(self._free), 1 + len(self._free) // (4 * self._size))
            for _ in range(share):
                self._assign(self._free.popleft(), process)

    def _hand_out_pinned(self) -> None:
        """A session that has begun goes before those that have not."""
        busy, held_back = {call.session for call in self._under_way.values()}, []
        while self._pinned and self._room:
            call = self._pinned.popleft()
            if call.session not in self._home_of:
                call.resolve(None if call.ends_session else SessionLostError())
            elif call.ends_session and call.session in busy:
                held_back.append(call)
            else:
                self._assign(call, self._home_of[call.session])
        self._pinned += held_back

    def _hand_out_lone(self) -> None:
        private = [process for process in self._processes if process.is_private]
        vacant = [process for process in private if not (process.seconds or process.sessions)]
        self._retire(vacant[len(self._lone) :])
        for _ in range(min(len(self._lone) - len(vacant), self._limits.processes - len(private))):
            self._start(is_private=True)
        for process in vacant:
            if process.ready and self._lone and self._room:
                self._assign(self._lone.popleft(), process)

    @property
    def _room(self) -> int:
        return self._limits.calls_at_once - len(self._under_way)

    def _start(self, is_private: bool) -> UserProcess:
        self._processes.append(process := UserProcess(self._program, self._env, is_private))
        return process

    def _assign(self, call: Call, process: UserProcess) -> None:
        if call.future.cancelled():
            return
        if session := call.session:
            if session.is_lost:
                return call.resolve(SessionLostError())
            process = self._home_of.setdefault(session, process)
            process.sessions.add(session)
        self._under_way[number := next(self._ids)] = call
        call.pid = process.pid
        process.assign(number, call.payload)

    def _wait(self) -> None:
        sockets = select.poll()
        sockets.register(self._alarm[0], select.POLLIN)
        for process in self._processes:
            process.send()
            sockets.register(process.socket, select.POLLIN | (select.POLLOUT if process.outbox else 0))
        started = time.monotonic()
        sockets.poll(TICK_S * 1000)
        for process in self._processes:
            process.charge(min(time.monotonic() - started, LONGEST_TICK_S))

    def _attend(self, process: UserProcess) -> None:
        ended = process.has_ended  # Asked first, so that its last words are read before it is judged.
        for number, answer in process.receive():
            call = self._under_way.pop(number)
            if call.ends_session and call.session:
                process.sessions.discard(call.session)
                del self._home_of[call.session]
            call.resolve(answer)
        if not process.ready:
            self._watch_import(process, ended)
        elif ended:
            self._judge_death(process)
        elif overdue := [number for number, seconds in process.seconds.items() if seconds > self._limits.timeout_s]:
            self._judge_hang(process, overdue[0])
        elif process.is_spent:
            self._retire([process])

    def _judge_death(self, process: UserProcess) -> None:
        reason, suspects = process.describe_end(), process.suspects_of_death()
        if len(suspects) > 1 and self._limits.isolates_suspects and not process.is_private:
            log.warning(f"A process that ran {len(suspects)} calls {reason}\nEach runs again alone, to find the cause.")
            for number in suspects:
                self._under_way[number].alone = True
            suspects = []
        self._blame(suspects[:1], reason, process, kill=True)

    def _judge_hang(self, process: UserProcess, number: int) -> None:
        """An abandoned call that merely waits does no harm, so the calls and sessions beside it may finish first."""
        stack, does_harm = process.examine(number)
        limit = f"{self._limits.timeout_key}={self._limits.timeout_s:g}"
        if does_harm and process.threads_at_work > 1:
            stack += (
                f"\nIt shared one GIL with {process.threads_at_work - 1} other calls. If they all compute, lower "
                "max_concurrency."
            )
        self._blame([number], f"was still running after {limit} and was killed{stack}", process, kill=does_harm)

    def _blame(self, numbers: list[int], reason: str, process: UserProcess, kill: bool) -> None:
        culprits = [self._under_way.pop(number) for number in numbers]
        for number, call in zip(numbers, culprits, strict=True):
            process.abandon(number)
            if call.session and not call.session.is_lost:
                self._lose(call.session)
        error = CallFailedError(reason, process.pid, process.signal_name)
        if kill or process.is_spent:
            self._retire([process])
        for call in culprits:
            call.resolve(error)

    def _watch_import(self, process: UserProcess, ended: bool) -> None:
        limit = max(IMPORT_TIMEOUT_S, self._limits.timeout_s)
        if process.unusable:
            reason = process.unusable
        elif ended:
            reason = f"importing the file {process.describe_end()}"
        elif process.import_seconds > limit:
            reason = f"importing the file took over {limit:g} s (a larger {self._limits.timeout_key} allows more)"
            reason += process.examine(None)[0]
        else:
            return
        raise UnusableProgramError(reason, process.pid, process.signal_name)

    def _lose(self, session: Session) -> None:
        session.is_lost = True
        self._home_of.pop(session).sessions.discard(session)

    def _retire(self, processes: Iterable[UserProcess]) -> None:
        """Their calls are made again, unless they needed a session's state."""
        for process in list(processes):
            process.kill()
            self._processes.remove(process)
            for session in list(process.sessions):
                self._lose(session)
            for call in (self._under_way.pop(number) for number in reversed(process.seconds)):
                if call.session:
                    call.resolve(SessionLostError(suspect=call.alone))
                else:
                    self._queue_of(call).appendleft(call)

    def _fail_all(self, error: Exception) -> None:
        calls = [*self._under_way.values(), *itertools.chain(*self._queues)]
        self._under_way.clear()
        for queue in self._queues:
            queue.clear()
        for process in self._processes:
            process.seconds.clear()
        self._retire(self._processes)
        self._abort_with = None
        for call in calls:
            call.resolve(error)
