"""Process groups. Tensor-parallel ranks are neighbours, so that they share a node."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup

# The trainer's own watchdog ends a stalled job, with a better message than a backend's timeout.
NO_TIMEOUT = timedelta(days=7)


def _own_group(members: list[list[int]], backend: str | None = None) -> ProcessGroup:
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=NO_TIMEOUT, backend=backend)
    return group


def _neighbours(size: int) -> list[list[int]]:
    return [list(range(first, first + size)) for first in range(0, dist.get_world_size(), size)]


class ProcessGroups:
    """Also what DeepSpeed calls an `mpu`; Megatron's `parallel_state` lacks two of the methods it needs."""

    def __init__(self, tensor_size: int, kv_heads: int) -> None:
        world = dist.get_world_size()
        self.tensor = _own_group(_neighbours(tensor_size))
        self.data = _own_group([list(range(first, world, tensor_size)) for first in range(tensor_size)])
        # With fewer KV heads than tensor ranks, the ranks that hold copies of one head.
        self.kv_replicas = _own_group(_neighbours(max(tensor_size // kv_heads, 1)))
        # One for each thread, because the loop, the loader and the background save must not interleave collectives.
        for_host = "gloo" if dist.get_backend() == "nccl" else None
        self.host, self.loading, self.saving = (_own_group(_neighbours(world), for_host) for _ in range(3))

    def get_model_parallel_group(self) -> ProcessGroup:
        return self.tensor

    def get_model_parallel_rank(self) -> int:
        return self.tensor.rank()

    def get_model_parallel_world_size(self) -> int:
        return self.tensor.size()

    def get_data_parallel_group(self) -> ProcessGroup:
        return self.data

    def get_data_parallel_rank(self) -> int:
        return self.data.rank()

    def get_data_parallel_world_size(self) -> int:
        return self.data.size()
