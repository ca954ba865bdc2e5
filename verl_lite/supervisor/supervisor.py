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
STOPPED = "had its process stopped, by a signal such as SIGSTOP or by a debugger, and nothing continued it"

log = logging.getLogger("verl_lite")


class Supervisor:
    """Processes start when they are first needed and stay until `close`. Calls share them, the oldest first.

    call = Call(arguments)
    supervisor.submit([call])
    call.future.result()  # The program's answer, or one of the errors in calls.py.
    """

    is_lost = False  # Only a supervisor on another node can be.

    def __init__(self, program: Program, limits: Limits, env: Mapping[str, str] | None = None) -> None:
        self._program = program
        self._limits = limits
        self._env = {**os.environ, **env} if env else None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(limits.processes, cores)
        self._ids = itertools.count()

        # While there are calls, one thread serves them, and it alone touches the processes and the queues.
        self._processes: list[UserProcess] = []
        self._home_of: dict[Session, UserProcess] = {}
        self._under_way: dict[int, Call] = {}
        self._free: deque[Call] = deque()  # Any shared process may take these calls.
        self._pinned: deque[Call] = deque()  # These must go to their session's process.
        self._lone: deque[Call] = deque()  # These need a process to themselves.
        self._asking: deque[Call] = deque()  # These only ask for the program's facts.
        self._delayed: deque[Call] = deque()  # These wait for their `not_before`.

        self._server: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closing = False
        self._abort_with: Exception | None = None
        self._submitted: list[Call] = []
        self._alarm: tuple[socket.socket, socket.socket]

    def facts(self) -> Future[Any]:
        """What the program said of itself when a process had loaded it."""
        call = Call(None)
        self.submit([call])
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
        server = self._server
        if server:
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
        if call.alone or (call.session and call.session.alone):
            return self._lone
        return self._free

    def _hand_out(self) -> None:
        # A delay may be over, and another call of the same session may have got a process.
        for queue in (self._delayed, self._lone):
            for _ in range(len(queue)):
                call = queue.popleft()
                self._queue_of(call).append(call)
        self._cancel_unwanted()
        self._hand_out_pinned()
        self._hand_out_lone()
        self._hand_out_free()

    def _cancel_unwanted(self) -> None:
        for process in self._processes:
            for number in process.seconds:
                if self._under_way[number].future.cancelled():
                    process.cancel(number)

    def _shared_processes(self) -> list[UserProcess]:
        return [process for process in self._processes if not (process.is_private or process.is_draining)]

    def _hand_out_free(self) -> None:
        shared = self._shared_processes()
        if self._free or self._asking:
            wanted = max(1, min(self._size, len(self._free) + len(self._under_way)))
            for _ in range(min(wanted - len(shared), self._vacancies)):
                shared.append(self._start(is_private=False))
        for process in self._processes:
            while process.ready and self._asking:
                self._asking.popleft().resolve(process.facts)
        for process in sorted(shared, key=_load_of):
            # Shares shrink as the queue does: few round trips, and the processes still finish together.
            share = min(self._room_in(process), len(self._free), 1 + len(self._free) // (4 * self._size))
            for _ in range(share):
                self._assign(self._free.popleft(), process)
        if not shared:
            self._hand_out_to_draining()

    def _hand_out_to_draining(self) -> None:
        """A session may need more calls before it can end and make room. Only those that begin a session wait."""
        for process in self._processes:
            if process.is_draining and process.sessions:
                allowed = (call for call in self._free if call.session is None or call.session in self._home_of)
                for call in list(itertools.islice(allowed, self._room_in(process))):
                    self._free.remove(call)
                    self._assign(call, process)

    def _hand_out_pinned(self) -> None:
        """A session that has begun goes before those that have not."""
        busy = {call.session for call in self._under_way.values()}
        held_back = []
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
        most = max(1, self._limits.processes - 1)  # The other calls keep a process, if there is more than one.
        wanted = min(len(self._lone) - len(vacant), most - len(private))
        self._make_room_for(wanted)
        for _ in range(min(wanted, self._vacancies)):
            self._start(is_private=True)
        for process in vacant:
            if process.ready and self._lone and self._room:
                self._assign(self._lone.popleft(), process)

    def _make_room_for(self, wanted: int) -> None:
        """Drain shared processes, until this many new ones will fit."""
        missing = wanted - self._vacancies - sum(process.is_draining for process in self._processes)
        least_busy_first = sorted(self._shared_processes(), key=_load_of)
        for process in least_busy_first[: max(0, missing)]:
            process.is_draining = True
            if process.is_spent:
                self._retire([process])

    @property
    def _vacancies(self) -> int:
        """Processes of every kind count toward the limit."""
        return self._limits.processes - len(self._processes)

    @property
    def _room(self) -> int:
        return self._limits.calls_at_once - len(self._under_way)

    def _room_in(self, process: UserProcess) -> int:
        if not process.takes_calls:
            return 0
        return max(0, min(self._room, self._limits.calls_in_a_process - len(process.seconds)))

    def _start(self, is_private: bool) -> UserProcess:
        process = UserProcess(self._program, self._env, is_private)
        self._processes.append(process)
        return process

    def _assign(self, call: Call, process: UserProcess) -> None:
        if call.future.cancelled():
            return
        session = call.session
        if session:
            if session.is_lost:
                call.resolve(SessionLostError())
                return
            process = self._home_of.setdefault(session, process)
            process.sessions.add(session)
        number = next(self._ids)
        self._under_way[number] = call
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

        self._restart_clocks(process)
        overdue = [
            number
            for number, seconds in process.seconds.items()
            if seconds - self._under_way[number].excused_s > self._limits.timeout_s
        ]
        if not process.ready:
            self._watch_import(process, ended)
        elif ended:
            self._judge_death(process, process.describe_end())
        elif overdue and process.is_stopped:
            self._judge_death(process, STOPPED)
        elif overdue:
            self._judge_hang(process, overdue[0])
        elif process.is_spent:
            self._retire([process])

    def _restart_clocks(self, process: UserProcess) -> None:
        for number in process.seconds:
            call = self._under_way[number]
            if call.has_progressed:
                call.has_progressed = False
                process.seconds[number] = 0.0

    def _judge_death(self, process: UserProcess, reason: str) -> None:
        suspects = process.suspects_of_death()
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
        elif process.import_seconds > limit and process.is_stopped:
            reason = f"importing the file {STOPPED}"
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
        """Kill the processes. Their calls are made again, unless they needed a session's state."""
        for process in list(processes):
            process.kill()
            self._processes.remove(process)
            for session in list(process.sessions):
                self._lose(session)
            for number in reversed(process.seconds):
                call = self._under_way.pop(number)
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


def _load_of(process: UserProcess) -> int:
    return len(process.seconds) + len(process.sessions)
