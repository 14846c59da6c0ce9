"""Joins the ranks, and hands their process group to DeepSpeed."""

import os
import pickle
import socket
import warnings
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from pretrain.parallel.device import Device
from pretrain.parallel.groups import NO_TIMEOUT
from pretrain.runtime.interfaces import keep_to_loopback, point_gloo_at
from pretrain.runtime.rank_info import RankInfo
from pretrain.runtime.rendezvous import LOOPBACK, address_of_rank_0
from pretrain.runtime.watchdog import Watchdog
from pretrain.tables.zero3.internals import skip_shared_memory_collectives

JOIN_TIMEOUT = timedelta(minutes=30)


def join_through(watchdog: Watchdog, info: RankInfo, device: Device) -> None:
    """Rank 0 opens torch's store on any free port, and tells the others which."""
    is_one_machine = watchdog.is_on_one_machine()
    if not is_one_machine and (address := watchdog.address_between_hosts()):
        point_gloo_at(address)
    store: dist.Store = dist.HashStore()
    host = address_of_rank_0(info)
    if info.ranks > 1 and info.rank == 0:
        listener = socket.create_server((LOOPBACK if is_one_machine else "", 0))
        port = watchdog.broadcast(listener.getsockname()[1])
        store = dist.TCPStore(host, port, info.ranks, True, JOIN_TIMEOUT, master_listen_fd=listener.detach())
    elif info.ranks > 1:
        store = dist.TCPStore(host, watchdog.broadcast(None), info.ranks, False, JOIN_TIMEOUT)
    join(store, info.rank, info.ranks, device, is_one_machine)


def flight_record(device: Device) -> bytes:
    """The last collectives of this rank, as `torchfrtrace` reads them. torch keeps 2,000 by default."""
    c10d: Any = torch._C._distributed_c10d
    options = {"includeCollectives": True, "includeStackTraces": True, "onlyActive": False}
    if device.is_cuda:
        return bytes(c10d._dump_nccl_trace(**options))
    # gloo records a group's members before torch has told it who they are.
    groups = {
        group.group_name: {"name": group.group_name, "desc": group.group_desc, "ranks": str(list(ranks))}
        for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items()
        if isinstance(group, dist.ProcessGroup)
    }
    return pickle.dumps(pickle.loads(c10d._dump_fr_trace(**options)) | {"pg_config": groups})


def join(store: dist.Store, rank: int, ranks: int, device: Device, is_one_machine: bool = True) -> None:
    if is_one_machine:
        keep_to_loopback()
    # A collective then starts before a product that is ready at the same time, and so overlaps with it.
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    # Given a device_id, every rank would take part in creating every NCCL group. Now only members do, on first use.
    dist.init_process_group(device.backend, store=store, rank=rank, world_size=ranks, timeout=NO_TIMEOUT)
    # torch 2.13 deprecates the only names that 2.11 has for some collectives, with a warning on every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # DeepSpeed assumes that each rank has all of the node's cores, and so warns of too few threads.
    deepspeed.utils.logger.addFilter(lambda record: "DeepSpeedCPUAdam steps on" not in record.getMessage())
    if not device.is_cuda:
        skip_shared_memory_collectives()
    deepspeed.init_distributed(device.backend, auto_mpi_discovery=False, verbose=False)
