"""Jobs across hosts, whose ranks have lost the shell's variables."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from pretrain.runtime.interfaces import point_gloo_at
from pretrain.runtime.rank_info import RankInfo
from pretrain.runtime.watchdog import Watchdog
from tests.support.commands import BIN, ROOT, run
from tests.support.two_hosts import two_hosts

INTERFACES = {"lo": ["127.0.0.1", "10.9.0.5"], "eth0": ["10.0.0.5"], "ib0": ["10.1.0.5", "10.1.0.6"]}


@pytest.fixture
def with_hostfile(job):
    """The real launcher, with two ranks on the first host, since the second of them reaches rank 0 by loopback."""
    (hostfile := job.folder / "hostfile").write_text("one slots=2\ntwo slots=1\n")
    launcher = [BIN / "deepspeed", "--hostfile", hostfile, "--no_ssh_check", "--master_addr", "one"]
    found = {"PATH": f"{job.folder}:{os.environ['PATH']}", "DS_ENV_FILE": str(job.folder / ".deepspeed_env")}

    def launch(*overrides, **shell):
        return run([*launcher, "launch/pretrain.py", *job.arguments(*overrides)], env=found | shell, cwd=ROOT)

    with two_hosts(job.folder):
        yield launch


@pytest.mark.slow
def test_hosts_whose_names_resolve_to_loopback_train_together(job, with_hostfile):
    with_hostfile("train.steps=3").ok()
    assert job.step() == 3


@pytest.mark.thorough
def test_a_lost_cache_directory_names_the_file_that_brings_it_back(job, with_hostfile):
    cache = job.folder / "hub-cache"
    lost = with_hostfile("train.init_from=some/model", HF_HOME=str(cache)).refused("HF_HOME over ssh", ".deepspeed_env")
    assert str(cache) not in lost.err
    (job.folder / ".deepspeed_env").write_text(f"HF_HOME={cache}\n")
    with_hostfile("train.init_from=some/model").refused(f"cached in {cache}")


@pytest.mark.parametrize(("nodes", "named"), [("2", True), ("1", False)])
def test_a_missing_compiler_names_the_file_only_across_nodes(job, nodes, named):
    outcome = job.run(env={"CXX": "no-such-compiler", "CROSS_SIZE": nodes}).refused("C++ compiler")
    assert (".deepspeed_env" in outcome.err) == named


@pytest.mark.parametrize(
    ("address", "own_choice", "chosen"),
    [
        ("10.1.0.5", "", "ib0"),
        ("10.1.0.6", "", "ib0"),
        ("10.1.0.5", "eth0", "eth0"),
        ("10.9.0.5", "", ""),
        ("10.7.0.5", "", ""),
    ],
)
def test_the_interface_for_an_address(monkeypatch, address, own_choice, chosen):
    listed = {
        name: [SimpleNamespace(family=socket.AF_INET, address=own) for own in addresses]
        for name, addresses in INTERFACES.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", own_choice)
    point_gloo_at(address)
    assert os.environ["GLOO_SOCKET_IFNAME"] == chosen


def test_a_job_on_one_host_has_no_address_between_hosts(monkeypatch):
    monkeypatch.setattr(Watchdog, "_watch", lambda _: None)
    neighbour = SimpleNamespace(host=socket.gethostname(), node="a", local_address="10.0.0.5", send=lambda **_: None)
    assert Watchdog(RankInfo(ranks=2), {1: neighbour}).address_between_hosts() is None
