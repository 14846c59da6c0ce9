"""Keeps a rank on the CPUs next to its GPU, so that its tables' memory is allocated there too."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")


def cpus_for(local_rank: int, gpu_addresses: Sequence[str], allowed: set[int], threads: int) -> set[int]:
    """`gpu_addresses` has each local rank's PCI address. A job with too few of the nearby CPUs keeps all of its own."""
    nearby = [_cpus_near(address) & allowed for address in gpu_addresses]
    own = nearby[local_rank]
    return own if len(own) >= threads * nearby.count(own) else allowed


def bind_process(cpus: set[int]) -> None:
    """Affinity belongs to a thread, and libraries have started some already."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def _cpus_near(address: str) -> set[int]:
    """The kernel writes ranges such as `0-47,96-143`. A container may hide the device."""
    listing = PCI_DEVICES / address / "local_cpulist"
    spans = [span.split("-") for span in listing.read_text().replace(",", " ").split()] if listing.exists() else []
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
