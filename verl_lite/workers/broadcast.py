"""The driver's side of the weight sync to a separate rollout. No weight passes through the driver."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.dispatch import gathered
from verl_lite.errors import Failure, WorkerError
from verl_lite.utils.progress import report_progress
from verl_lite.workers.sync import WeightReceiver, WeightSender

# A broken link is nearly always the echo of a dead rollout worker, and its watchdog needs a moment to say which.
CAUSE_WAIT_S = 5


class WeightBroadcast:
    """The constructor connects the two groups."""

    def __init__(self, trainers: RayWorkerGroup, rollout_workers: RayWorkerGroup) -> None:
        self._rollout_workers = rollout_workers
        self._sender = trainers.role("weight_sender", WeightSender)
        receiver = rollout_workers.role("weight_receiver", WeightReceiver)
        specs = gathered(self._sender.describe())[0]
        address = receiver.listen()
        self._call_both(partial(receiver.connect, address, specs), partial(self._sender.connect, address, specs))

    def send_during(self, receive: Callable[[], None]) -> None:
        """`receive` is a call in which the rollout reads the weights once."""
        self._call_both(receive, lambda: gathered(self._sender.send())[0])

    def _call_both(self, on_rollout: Callable[[], None], on_trainer: Callable[[], str | None]) -> None:
        """Each side waits for the other, so the rollout's call gets a thread. The trainer's returns any problem."""
        self._rollout_workers.raise_if_failed()
        with ThreadPoolExecutor(1, "weight-sync") as thread:
            receiving = thread.submit(on_rollout)
            try:
                problem = on_trainer()
                deadline = time.monotonic() + CAUSE_WAIT_S
                while not wait([receiving], 0.2).done:
                    report_progress()  # The rollout's own watchdog limits this wait.
                    if problem and time.monotonic() > deadline:
                        self._fail(problem)
            except BaseException:
                self._rollout_workers.close()  # Its ranks would wait for the trainer for ever.
                raise
        receiving.result()
        if problem:  # The rollout has all of these weights, but the link would carry no others.
            self._fail(problem)
            self._rollout_workers.raise_if_failed()

    def _fail(self, problem: str) -> None:
        message = f"The trainer could not send its weights to the rollout: {problem}"
        self._rollout_workers.fail(WorkerError(Failure("raised", message, method="weight_sender.send")))
