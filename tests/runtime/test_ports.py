"""A job on one machine listens on the loopback interface alone, whatever its hostname resolves to."""

import ipaddress
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import BIN, PRETRAIN, Running, run
from tests.support.two_hosts import ADDRESSES, NAMESPACES, two_hosts

LISTENING = "0A"
RANK = [sys.executable, "launch/pretrain.py"]
SLURM = "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_PROCID=$n SLURM_LOCALID=$n"
TORCHRUN_PORT = 29600


def by_hand(variables):
    return ["bash", "-c", f'for n in 0 1; do MASTER_ADDR=one {variables} "$@" & done; wait', "-", *RANK]


LAUNCHERS = {
    "pretrain": [*PRETRAIN, "train", "--ranks", 2],
    "deepspeed": [BIN / "deepspeed", "--num_accelerators", 2, "--master_addr", "one", "launch/pretrain.py"],
    "torchrun": [
        BIN / "torchrun",
        "--nproc-per-node",
        2,
        "--master-addr",
        "one",
        "--master-port",
        TORCHRUN_PORT,
        RANK[1],
    ],
    "srun": by_hand(SLURM),
    "any other": by_hand("WORLD_SIZE=2 RANK=$n LOCAL_RANK=$n"),
}


def listeners(pid):
    """In that process's network namespace."""
    for table in ("tcp", "tcp6"):
        for _, local, _, state, *_ in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
            packed, port = bytes.fromhex(local.partition(":")[0]), int(local.partition(":")[2], 16)
            address = ipaddress.ip_address(b"".join(packed[n : n + 4][::-1] for n in range(0, len(packed), 4)))
            if state == LISTENING:
                yield getattr(address, "ipv4_mapped", None) or address, port


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_nothing_listens_on_the_network(job, tmp_path, launcher):
    with two_hosts(tmp_path):
        (tmp_path / "one.hosts").write_text(f"{ADDRESSES['one']} one\n127.0.0.1 localhost\n")
        pid, seen = int((tmp_path / "one.pid").read_text()), set()
        on_host = ["nsenter", "--target", pid, *NAMESPACES, f"--wd={Path.cwd()}"]
        assert run([*on_host, "hostname", "-i"]).out.strip() == ADDRESSES["one"]
        with Running(
            [([*on_host, *LAUNCHERS[launcher], *job.arguments("train.steps=9999")], {})], tmp_path / "log"
        ) as running:
            running.until(lambda: seen.update(listeners(pid)) or time.sleep(0.02) or job.step() > 2)
    assert len(seen) > 2
    # That one is torchrun's own.
    assert {(address, port) for address, port in seen if not address.is_loopback and port != TORCHRUN_PORT} == set()
