"""A network namespace with loopback alone. Whatever runs in it was started by these tests, and ends with them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.runs import ROOT, Run, send

# Ray would replace 127.0.0.1 with an address of its own choice.
ADDRESSES = ("127.0.0.2", "127.0.0.3")
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def require(*programs):
    missing = [program for program in ("unshare", "nsenter", "ip", *programs) if not shutil.which(program)]
    if missing:
        reason = f"needs {', '.join(missing)} on PATH (see .ci/run for the packages)"
    elif os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        reason = "needs root, with the right to create network and mount namespaces"
    else:
        return
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def steps_done(run):
    return len(Run(run).metrics)


class Sandbox:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="vl", dir="/tmp"))  # Socket paths must be short.
        self.home = self.folder / "home"
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # No cloud look-up.
        self.env = QUIET | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}:{self.folder}",
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.folder),
            "LANG": "C.UTF-8",
        }
        setup = ["ip link set lo up", *(f"ip addr add {address}/8 dev lo" for address in ADDRESSES), "echo up", "read"]
        command = ["unshare", "--net", "bash", "-c", " && ".join(setup)]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._holder.stdout.readline() == "up\n"
        self.holder_pid = self._holder.pid
        self._namespace = f"/proc/{self.holder_pid}/ns/net"

    def start(self, *command, log, env=None):
        with open(log, "a") as output:
            return subprocess.Popen(**self._inside(command, env), stdout=output, stderr=subprocess.STDOUT)

    def run(self, *command, check=True, env=None):
        done = subprocess.run(**self._inside(command, env), capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def processes(self):
        ours, found = os.readlink(self._namespace), []
        for process in psutil.process_iter(["name", "cmdline"]):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == ours and process.pid != self._holder.pid:
                    found.append(process)
        return found

    def close(self):
        while processes := self.processes():
            send(processes, signal.SIGKILL)
            time.sleep(0.05)
        self._holder.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _inside(self, command, env):
        words = ["nsenter", f"--net={self._namespace}", *map(str, command)]
        return {"args": words, "env": self.env | (env or {}), "cwd": self.folder, "stdin": subprocess.DEVNULL}
