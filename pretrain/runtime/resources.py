"""The GPUs and the host memory that this process may use."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def has_gpu_driver() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(Path("/dev").glob("nvidia[0-9]*"))


def local_gpus() -> int:
    if not has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count()


def host_memory_bytes() -> int:
    """The node's memory, or the limit of a control group around this process, such as a Slurm job's."""
    limits = [int(psutil.virtual_memory().total)]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path("/sys/fs/cgroup", controllers, *level.parts[1:], name).read_text()))
    return min(limits)
