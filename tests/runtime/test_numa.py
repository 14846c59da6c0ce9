import os
import sys

import pytest

from pretrain.runtime import numa
from tests.support.commands import run

GPUS = {"0000:18:00.0": "0-3,8-11\n", "0000:2a:00.0": "0-3,8-11\n", "0000:9a:00.0": "4-7,12\n"}


@pytest.fixture(autouse=True)
def pci_devices(tmp_path, monkeypatch):
    for address, cpus in GPUS.items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "local_cpulist").write_text(cpus)
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)


def test_a_rank_gets_the_allowed_cpus_next_to_its_gpu():
    allowed = set(range(1, 16))
    assert numa.cpus_for(1, list(GPUS), allowed, threads=3) == {1, 2, 3, 8, 9, 10, 11}
    assert numa.cpus_for(2, list(GPUS), allowed, threads=3) == {4, 5, 6, 7, 12}


def test_ranks_are_not_crowded_onto_too_few_cpus():
    assert numa.cpus_for(0, list(GPUS), set(range(8)), threads=3) == set(range(8))
    assert numa.cpus_for(0, ["0000:ff:00.0"], {0, 1}, threads=1) == {0, 1}


def test_threads_that_already_run_are_bound_too():
    cpu = min(os.sched_getaffinity(0))
    code = f"""
import os, threading, time
from pretrain.runtime.numa import bind_process
thread = threading.Thread(target=time.sleep, args=[60], daemon=True)
thread.start()
bind_process({{{cpu}}})
print(os.sched_getaffinity(thread.native_id))
"""
    assert run([sys.executable, "-c", code]).ok().out.strip() == str({cpu})
