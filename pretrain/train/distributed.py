"""Joins the ranks, and hands their process group to DeepSpeed."""

import os
import socket
import warnings
from datetime import timedelta

import deepspeed
import torch.distributed as dist

from pretrain.parallel.device import Device
from pretrain.parallel.groups import NO_TIMEOUT
from pretrain.runtime.interfaces import point_gloo_at
from pretrain.runtime.rank_info import RankInfo
from pretrain.runtime.rendezvous import listening_address
from pretrain.runtime.watchdog import Watchdog
from pretrain.train.optim.zero_internals import skip_shared_memory_collectives

JOIN_TIMEOUT = timedelta(minutes=30)


def join_through(watchdog: Watchdog, info: RankInfo, device: Device) -> None:
    """Rank 0 opens torch's store on any free port, and tells the others which."""
    if address := watchdog.address_between_hosts():
        point_gloo_at(address)
    store: dist.Store = dist.HashStore()
    if info.ranks > 1 and info.rank == 0:
        listener = socket.create_server((listening_address(info), 0))
        port = watchdog.broadcast(listener.getsockname()[1])
        store = dist.TCPStore(info.address, port, info.ranks, True, JOIN_TIMEOUT, master_listen_fd=listener.detach())
    elif info.ranks > 1:
        store = dist.TCPStore(info.address, watchdog.broadcast(None), info.ranks, False, JOIN_TIMEOUT)
    join(store, info.rank, info.ranks, device)


def join(store: dist.Store, rank: int, ranks: int, device: Device) -> None:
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
