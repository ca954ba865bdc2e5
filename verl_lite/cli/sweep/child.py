"""The process in which a sweep checks its configs or trains one, so that its own holds no device and cannot crash."""

import ctypes
import os
import pickle
import signal
import sys
from contextlib import ExitStack

from verl_lite.cli.common import exit_code_of
from verl_lite.cli.sweep.checks import check_each
from verl_lite.cli.train import train
from verl_lite.utils.streams import forgive_lost_output

PR_SET_PDEATHSIG = 1


def main(task: str, parent: int, request: int, answer: int) -> int:
    # Where the sweep is killed, its run saves and ends too, and so leaves the folder to the next launch.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:
        return 128 + signal.SIGTERM
    forgive_lost_output()
    with os.fdopen(request, "rb") as file:
        sys.path[:], work = pickle.load(file)
    with os.fdopen(answer, "wb") as file, ExitStack() as until_reported:
        if task == "check":
            return exit_code_of(lambda: pickle.dump(check_each(work), file))
        return exit_code_of(lambda: train(work, until_reported))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
