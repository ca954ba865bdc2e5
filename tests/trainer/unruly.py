"""Estimators that misbehave in the driver, from the second step on. For `external_lib`."""

import contextlib
import ctypes
import itertools
import pdb
import signal
import sys
import threading
import time

from verl_lite import register_adv_est
from verl_lite.controller import report_progress


def from_the_second_step(misbehave):
    steps = itertools.count(1)

    @register_adv_est(misbehave.__name__)
    def estimator(inputs, config):
        if next(steps) % 2 == 0:
            misbehave()
        return inputs.scores

    return misbehave


@from_the_second_step
def sleeps():
    while True:
        with contextlib.suppress(Exception):
            time.sleep(0.5)


@from_the_second_step
def holds_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


@from_the_second_step
def cannot_be_interrupted():
    signal.signal(signal.SIGURG, signal.SIG_IGN)
    holds_the_gil()


@from_the_second_step
def exits():
    sys.exit(0)


@from_the_second_step
def prints():
    print("x" * 200_000, flush=True)


@from_the_second_step
def is_slow_and_says_so():
    for _ in range(70):
        time.sleep(0.1)
        report_progress()


@from_the_second_step
def is_debugged():
    class Typist:
        def readline(self):
            threading.Event().wait(7)
            return "continue\n"

    pdb.Pdb(stdin=Typist(), stdout=sys.stderr, nosigint=True).set_trace()
