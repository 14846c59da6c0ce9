"""Which rank this process is, whichever launcher started it."""

import math
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from pretrain.common.errors import UserError


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 29500
    # None if the launcher does not say.
    is_one_machine: bool | None = None

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "RankInfo":
        if "RANK" in environment and "WORLD_SIZE" in environment:
            rank, ranks, local = environment["RANK"], environment["WORLD_SIZE"], environment.get("LOCAL_RANK")
        elif "SLURM_STEP_NUM_TASKS" in environment:
            rank, ranks, local = (environment[f"SLURM_{name}"] for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
            if int(environment["SLURM_STEP_NUM_NODES"]) > 1 and "MASTER_ADDR" not in environment:
                raise UserError(
                    "A multi-node job needs MASTER_ADDR, the address of its first node. `pretrain submit` sets it for "
                    "you."
                )
        else:
            return cls()
        # torchrun's agent listens on MASTER_PORT itself.
        port = int(environment.get("MASTER_PORT", cls.port)) + ("TORCHELASTIC_RUN_ID" in environment)
        is_one_machine = _is_one_machine(environment, ranks)
        address = cls.address if is_one_machine else environment.get("MASTER_ADDR", cls.address)
        return cls(int(rank), int(ranks), int(local or rank), address, port, is_one_machine)

    def export(self) -> None:
        """DeepSpeed reads these, and srun sets none of them."""
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.ranks), LOCAL_RANK=str(self.local_rank))


def node_name() -> str:
    """As Slurm calls this machine, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _is_one_machine(environment: Mapping[str, str], ranks: str) -> bool | None:
    # torchrun and deepspeed, in that order. Either may run inside a Slurm step.
    if local_ranks := environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE"):
        return local_ranks == ranks
    if environment.get("SLURM_STEP_NUM_TASKS") == ranks and "SLURM_STEP_NUM_NODES" in environment:
        return environment["SLURM_STEP_NUM_NODES"] == "1"
    return None


def rank_environment(ranks_on_host: int) -> dict[str, str]:
    """Defaults to set before torch is imported. The host's Adam pass uses these threads, on a GPU node too."""
    cores = len(os.sched_getaffinity(0))
    threads = max(cores // ranks_on_host, 1)
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        # A launcher inside a task, as in an interactive shell, shares that task's CPUs between its ranks.
        tasks_on_host = math.ceil(int(os.environ["SLURM_STEP_NUM_TASKS"]) / int(os.environ["SLURM_STEP_NUM_NODES"]))
        threads = max(min(int(os.environ["SLURM_CPUS_PER_TASK"]), cores) // math.ceil(ranks_on_host / tasks_on_host), 1)
    return {
        "OMP_NUM_THREADS": str(threads),
        # Huge pages for large tensors spare a CPU step most of its page faults.
        "THP_MEM_ALLOC_ENABLE": "1",
        # Unlike Triton's own, that launcher keeps the GIL while it waits for a GPU (PyTorch's issue 163061). The
        # loader, the tables' update and the watchdog would wait with it.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
    }


def users_environment() -> dict[str, str]:
    """Without the OMP_NUM_THREADS=1 that torchrun sets when the user has not, so that our own default applies."""
    environment = dict(os.environ)
    if environment.get("OMP_NUM_THREADS") == "1" and _torchrun_started_without("OMP_NUM_THREADS"):
        del environment["OMP_NUM_THREADS"]
    return environment


def _torchrun_started_without(variable: str) -> bool:
    """Linux shows the environment that a process started with, whatever it has set since."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    with suppress(psutil.Error):
        # torchrun gives that ID only to its descendants, which may include a wrapper script.
        for ancestor in psutil.Process().parents():
            if "TORCHELASTIC_RUN_ID" not in (at_start := ancestor.environ()):
                return variable not in at_start
    return False
