"""A real Slurm with two nodes, inside a sandbox."""

import os
import re
import socket
from dataclasses import dataclass

from tests.runs import wait_until
from tests.slurm.sandbox import ADDRESSES, Sandbox

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node1 NodeHostname={host} NodeAddr={addresses[0]} Port=17001 CPUs=32 RealMemory=300000 Gres=gpu:2
NodeName=node2 NodeHostname={host} NodeAddr={addresses[1]} Port=17002 CPUs=32 RealMemory=300000 Gres=gpu:2
PartitionName=main Nodes=node1,node2 Default=YES State=UP GraceTime=120
PartitionName=urgent Nodes=node1,node2 PriorityTier=9
"""


def start_slurm(sandbox):
    folder = sandbox.folder / "slurm"
    for name in ("state", "spool-node1", "spool-node2"):
        (folder / name).mkdir(parents=True)
    host, log = socket.gethostname().partition(".")[0], folder / "daemons.log"
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, addresses=ADDRESSES))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")  # Any device file will do.
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    sandbox.env["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    # --force, because munged wants its socket's folder to be open to every user.
    sandbox.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files, log=log)
    wait_until((folder / "munge.socket").exists, 20, log.read_text)
    sandbox.start("slurmctld", "-D", log=log)
    for node in ("node1", "node2"):
        sandbox.start("slurmd", "-D", "-N", node, log=log)
    wait_until(lambda: sandbox.run("sinfo", "-hNpmain", "-o%t", check=False).split() == ["idle"] * 2, 30, log.read_text)


@dataclass
class Job:
    sandbox: Sandbox
    id: str

    @classmethod
    def queued_by(cls, sandbox, *command, env=None):
        return cls(sandbox, re.fullmatch(r"Submitted batch job (\d+)\n", sandbox.run(*command, env=env))[1])

    def log(self):
        path = self.sandbox.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.sandbox.run("scontrol", "show", "job", self.id))[1]

    def has_ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.has_ended(), explain=self.log)
        assert condition(), self.log()

    def exit_code(self):
        wait_until(self.has_ended, explain=self.log)
        code, signal_number = map(int, self.field("ExitCode").split(":"))
        return code or -signal_number
