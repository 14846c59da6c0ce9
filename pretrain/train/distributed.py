"""Joins the ranks, and hands their process group to DeepSpeed."""

import socket
import warnings
from datetime import timedelta

import deepspeed
import torch.distributed as dist

from pretrain.parallel.device import Device
from pretrain.parallel.groups import NO_TIMEOUT
from pretrain.train.lifeline import Lifeline
from pretrain.train.place import Place
from pretrain.train.rendezvous import listening_address
from pretrain.train.zero_internals import skip_shared_memory_collectives

JOIN_TIMEOUT = timedelta(minutes=30)


def join_through(lifeline: Lifeline, place: Place, device: Device) -> None:
    """Rank 0 opens torch's store on any free port, and tells the others which."""
    store: dist.Store = dist.HashStore()
    if place.ranks > 1 and place.rank == 0:
        listener = socket.create_server((listening_address(place), 0))
        port = lifeline.share(listener.getsockname()[1])
        store = dist.TCPStore(place.address, port, place.ranks, True, JOIN_TIMEOUT, master_listen_fd=listener.detach())
    elif place.ranks > 1:
        store = dist.TCPStore(place.address, lifeline.share(None), place.ranks, False, JOIN_TIMEOUT)
    join(store, place.rank, place.ranks, device)


def join(store: dist.Store, rank: int, ranks: int, device: Device) -> None:
    device_id = device.torch if device.is_cuda else None
    dist.init_process_group(
        device.backend, store=store, rank=rank, world_size=ranks, timeout=NO_TIMEOUT, device_id=device_id
    )
    # DeepSpeed calls collectives by names that torch 2.13 deprecates, with a warning on every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # It takes the cores that ranks share for one rank's, and so warns of too few threads.
    deepspeed.utils.logger.addFilter(lambda record: "DeepSpeedCPUAdam steps on" not in record.getMessage())
    if not device.is_cuda:
        skip_shared_memory_collectives()
    deepspeed.init_distributed(device.backend, auto_mpi_discovery=False, verbose=False)
