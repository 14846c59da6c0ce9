"""A real two-node Slurm in namespaces of its own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import PRETRAIN, run, wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=1 RealMemory=64000 Gres=gpu:1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=1 RealMemory=64000 Gres=gpu:1
PartitionName=usual Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""
START = """
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
munged --foreground --force --key-file=munge.key --socket=$PWD/munge.socket --pid-file=munge.pid --seed-file=seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D & slurmd -D -N n1 & slurmd -D -N n2 &
wait
"""
FREEZER = Path("/sys/fs/cgroup/freezer")


class Slurm:
    def __init__(self, folder, pid):
        self.folder, self._pid = folder, pid

    def run(self, *words):
        inside = ["nsenter", "--target", self._pid, "--net", "--pid", "--mount", f"--wd={self.folder}"]
        return run([*inside, *words], env={"SLURM_CONF": str(self.folder / "slurm.conf")})

    def pretrain(self, *words):
        return self.run(*PRETRAIN, *words)

    def field(self, job, name):
        return self.run("scontrol", "show", "job", job).out.split(f" {name}=")[1].split()[0]

    def ranks(self):
        """By their numbers."""
        found = {}
        for process in psutil.Process(self._pid).children(recursive=True):
            with suppress(psutil.Error):
                words = process.cmdline()
                if len(words) > 1 and words[1].endswith("launch/pretrain.py"):
                    found[int(process.environ()["SLURM_PROCID"])] = process
        return found

    def drain(self, seconds=400):
        wait_for(lambda: not self.run("squeue", "--noheader").ok().out, seconds, pause=0.5)


@contextmanager
def slurm_cluster():
    tools = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    if os.geteuid() or run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).code:
        pytest.skip("a private Slurm needs root and namespaces")
    if not os.access(FREEZER, os.W_OK):
        pytest.skip(
            "Slurm's cgroup tracking needs the version 1 freezer, and its other kinds would pass a broken script"
        )
    with tempfile.TemporaryDirectory(prefix="slurm") as scratch:  # short, as a socket's path must be
        folder = Path(scratch)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().split(".")[0]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null Flags=no_gpu_env\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        # Now, since the cluster sees no later mount.
        (folder / "disk").mkdir()
        run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder / "disk"]).ok()
        command = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", START]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}, stdout=log, stderr=log
            )
        try:
            cluster = Slurm(folder, wait_for(psutil.Process(process.pid).children)[0].pid)
            wait_for(lambda: cluster.run("sinfo", "-h", "-p", "usual", "-o", "%D %t").out == "2 idle\n", 60, pause=0.3)
            yield cluster
        finally:
            process.kill()
            process.wait()
            run(["umount", "--lazy", folder / "disk"])
            wait_for(_remove_freezers, 20, pause=0.2)


def _remove_freezers():
    for group in sorted((path for node in FREEZER.glob("slurm_n[12]") for path in node.glob("**/")), reverse=True):
        with suppress(OSError):
            group.rmdir()
    return not any(FREEZER.glob("slurm_n[12]"))
