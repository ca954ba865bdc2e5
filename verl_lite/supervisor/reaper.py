"""The parent of one supervised process, run as `reaper.py DESCRIPTORS COMMAND...`. It ends what that process leaves.

Linux hands every orphan to its nearest "subreaper", whatever session it has started and whatever its environment
holds. So when the process ends, by a crash or with the driver too, its descendants all become this script's children.
The script starts without site-packages, so it imports the standard library alone.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    descriptors, *command = sys.argv[1:]
    # Slurm signals every process of a job, and this one must be the last to end.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the driver ignores it, no child could be waited for.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    worker = os.posix_spawn(command[0], command, os.environ, setsigmask=())
    for descriptor in descriptors.split(","):
        os.close(int(descriptor))
    status = _wait_for(worker)
    _kill_descendants()
    _exit_with(status)


def _wait_for(worker: int) -> int:
    """Orphans that end meanwhile are reaped too, or they would pile up as zombies."""
    while True:
        pid, status = os.wait()
        if pid == worker:
            return status


def _kill_descendants() -> None:
    """Each round kills one generation, whose children then become ours."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # This raises when no child is left.
            killed = [child for child in _children() if _kill(child)]
            if not killed:
                return
            for child in killed:
                os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            # The state and the parent follow the command's name, which may hold any character.
            parent = stat.read().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(pid))
    return children


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:  # The child has become another user, as under sudo.
        return False
    return True


def _exit_with(status: int) -> None:
    """The driver reads from this process how the worker ended."""
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    main()
