"""Process groups. Tensor-parallel ranks are neighbours, so that they share a node."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from pretrain.config.layout import Layout

# The trainer's own watchdog ends a stalled job, with a better message than a backend's timeout.
NO_TIMEOUT = timedelta(days=7)


def _own_group(members: list[list[int]], backend: str | None = None) -> ProcessGroup:
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=NO_TIMEOUT, backend=backend)
    return group


def _neighbours(size: int) -> list[list[int]]:
    return [list(range(first, first + size)) for first in range(0, dist.get_world_size(), size)]


class ProcessGroups:
    """Also what DeepSpeed calls an `mpu`; Megatron's `parallel_state` lacks two of the methods it needs."""

    def __init__(self, layout: Layout, kv_heads: int) -> None:
        world, tensor_size = dist.get_world_size(), layout.tensor
        grid = torch.arange(world).view(layout.data, tensor_size).T
        self._world = dist.group.WORLD
        self.tensor = _own_group(_neighbours(tensor_size))
        self.data = _own_group(grid.tolist())
        self.context = _own_group(grid.reshape(-1, layout.context).tolist())
        # The backbone is sharded over some of those, and the others hold copies of the shards.
        by_copy = grid.reshape(tensor_size, layout.copies, layout.shards)
        self.shards = self.data if layout.copies == 1 else _own_group(by_copy.flatten(0, 1).tolist())
        self.copies = _own_group(by_copy.mT.flatten(0, 1).tolist()) if layout.copies > 1 else None
        self._backbone_ranks = by_copy[self.tensor.rank()].tolist()
        # Neighbours among the shards' ranks hold different experts, and the others shard the same ones.
        self.experts, self.expert_shards = None, self.shards
        if layout.expert > 1:
            by_expert = by_copy.reshape(-1, layout.shards // layout.expert, layout.expert)
            self.experts = _own_group(by_expert.flatten(0, 1).tolist())
            self.expert_shards = _own_group(by_expert.mT.flatten(0, 1).tolist())
        # With fewer KV heads than tensor ranks, the ranks that hold copies of one head.
        self.kv_replicas = _own_group(_neighbours(max(tensor_size // kv_heads, 1)))
        # One for each thread, because the loop, the loader and the background save must not interleave collectives.
        for_host = "gloo" if dist.get_backend() == "nccl" else None
        self.host, self.loading, self.saving = (_own_group(_neighbours(world), for_host) for _ in range(3))

    def from_rank_0(self, value: Any) -> Any:
        """Collective, for the main thread."""
        dist.broadcast_object_list(held := [value], src=0, group=self.host)
        return held[0] if dist.get_rank() else value

    def collectives_begun(self) -> int:
        """By the loop, in which every rank begins as many. For any thread."""
        groups: set[Any] = {self.tensor, self.data, self.context, self.shards, self.copies, self.experts}
        groups |= {self.expert_shards, self.kv_replicas, self.host, self._world}
        return sum(group._get_sequence_number_for_group() for group in groups if group and group.size() > 1)

    def backbone_mesh(self, device: torch.device) -> DeviceMesh:
        return self._mesh(self.shards, self._backbone_ranks, device)

    def expert_mesh(self, device: torch.device) -> DeviceMesh:
        """Of the ranks that have this one's experts."""
        own = slice(self.experts.rank(), None, self.experts.size()) if self.experts else slice(None)
        return self._mesh(self.expert_shards, [ranks[own] for ranks in self._backbone_ranks], device)

    def _mesh(self, shards: ProcessGroup, ranks: list[list[int]], device: torch.device) -> DeviceMesh:
        if self.copies is None:
            return DeviceMesh.from_group(shards, device.type)
        return DeviceMesh.from_group([self.copies, shards], device.type, ranks, mesh_dim_names=("copies", "shards"))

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
