"""Plain connections from every rank to rank 0, made before torch is imported."""

import errno
import json
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from pretrain.common.errors import UserError
from pretrain.runtime.rank_info import RankInfo, node_name

JOIN_TIMEOUT_SECONDS = 600
HANDSHAKE_SECONDS = 5
LOOPBACK = "127.0.0.1"
# Under a launcher that does not say where the ranks are, those that take longer than this may be on other machines.
LOCAL_RANKS_SECONDS = 15
# A stopped process's kernel still acknowledges, so only a lost node runs into this.
LOST_NODE_MILLISECONDS = 40_000
MAX_MESSAGE_BYTES = 2**20


class Channel:
    """JSON messages, one per line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, LOST_NODE_MILLISECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._unread = connection, b""
        self.host, self.node = socket.gethostname(), node_name()

    @property
    def local_address(self) -> str:
        return str(self._connection.getsockname()[0])

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # `receive` reports a dead peer
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive_exactly(self, **message: Any) -> bool:
        """Reads no further, so that whatever follows is still there for `receive`."""
        expected = json.dumps(message).encode() + b"\n"
        return self._connection.recv(len(expected), socket.MSG_WAITALL) == expected

    def receive(self) -> list[dict[str, Any]] | None:
        """The messages that have arrived, or None if the peer is gone."""
        try:
            data = self._connection.recv(65536)
            *lines, self._unread = (self._unread + data).split(b"\n")
            return (
                [dict(json.loads(line)) for line in lines] if data and len(self._unread) < MAX_MESSAGE_BYTES else None
            )
        except (OSError, ValueError, TypeError):
            return None


def connect(info: RankInfo, job: str, cancelled: Callable[[], bool]) -> dict[int, Channel]:
    """Channels by rank: rank 0 gets one to every other, the others one to rank 0. `job` tells jobs apart."""
    if info.ranks == 1:
        return {}
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS

    def still_waiting() -> bool:
        if cancelled():
            raise SystemExit(1)
        return time.monotonic() < deadline

    return _accept(info, job, still_waiting) if info.rank == 0 else {0: _call(info, job, still_waiting)}


def _accept(info: RankInfo, job: str, still_waiting: Callable[[], bool]) -> dict[int, Channel]:
    """The port is opened to the network only if some rank is on another machine."""
    channels: dict[int, Channel] = {}

    def accept_on(address: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with _listener(address, info) as listener:
            while (missing := sorted(set(range(1, info.ranks)) - set(channels))) and time.monotonic() < deadline:
                if not still_waiting():
                    raise UserError(
                        f"Ranks {missing} did not join within {JOIN_TIMEOUT_SECONDS} seconds. Check that every rank "
                        "runs the same command."
                    )
                with suppress(TimeoutError):
                    channel = Channel(listener.accept()[0])
                    handshake = (channel.receive() or [{}])[0]
                    if handshake.get("job") == job and handshake.get("rank") in missing:
                        channel.host, channel.node = handshake["host"], handshake["node"]
                        channels[handshake["rank"]] = channel
                        channel.send(welcome=job)
                    else:
                        channel.close()

    if info.address == "localhost" or info.address.startswith("127."):
        accept_on(LOOPBACK, math.inf)
    elif info.is_one_machine is None:
        accept_on(LOOPBACK, LOCAL_RANKS_SECONDS)
    if len(channels) < info.ranks - 1:
        accept_on("", math.inf)
    return channels


def _listener(address: str, info: RankInfo) -> socket.socket:
    try:
        listener = socket.create_server((address, info.port), backlog=info.ranks)
    except OSError as error:
        state = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise UserError(
            f"Port {info.port} {state}. Choose another with `deepspeed --master_port N` or MASTER_PORT=N."
        ) from None
    listener.settimeout(0.5)
    return listener


def _call(info: RankInfo, job: str, still_waiting: Callable[[], bool]) -> Channel:
    while still_waiting():
        with suppress(OSError):
            channel = Channel(socket.create_connection((address_of_rank_0(info), info.port), HANDSHAKE_SECONDS))
            channel.send(job=job, rank=info.rank, host=channel.host, node=channel.node)
            if channel.receive_exactly(welcome=job):
                return channel
            channel.close()
        time.sleep(0.2)
    raise UserError(
        f"Rank {info.rank} could not reach rank 0 at {info.address}:{info.port} within {JOIN_TIMEOUT_SECONDS} seconds."
    )


def address_of_rank_0(info: RankInfo) -> str:
    """Ranks on its machine reach it through the loopback interface."""
    with suppress(OSError):
        address = socket.gethostbyname(info.address)
        addresses = (entry.address for entries in psutil.net_if_addrs().values() for entry in entries)
        if address.startswith("127.") or address in addresses:
            return LOOPBACK
    return info.address
