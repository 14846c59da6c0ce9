"""Ends the whole job, with one message, when any rank fails, dies or stalls.

Collectives cannot do this, because a rank that waits in one never learns why its peer is not coming.
"""

import errno
import os
import queue
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from pretrain.common.errors import UserError, is_transient
from pretrain.runtime.rank_info import RankInfo
from pretrain.runtime.rendezvous import LOOPBACK, Channel

TICK_SECONDS = 0.5
# A rank's death makes its peers' collectives raise. They wait this long, so that the death is what gets reported.
PEER_ERROR_DELAY_SECONDS = 1.0
ANSWER_SECONDS = 8.0
SILENT_TICKS = 6


class Watchdog:
    def __init__(self, info: RankInfo, channels: dict[int, Channel]) -> None:
        self._info, self._channels = info, channels
        self._broadcasts: queue.Queue[Any] = queue.Queue()
        self._finished: queue.Queue[int] = queue.Queue()
        self._ending = threading.Lock()
        self._heard_at = dict.fromkeys(channels, 0)
        # Counted in ticks, not by the clock, so that a job that was suspended whole does not look stalled.
        self._tick = self._progress_tick = 0
        self._stall_minutes = float("inf")
        # Rank 0 calls these with the exit code, however the job ends.
        self.on_exit: list[Callable[[int], object]] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def hosts(self) -> list[str]:
        """Each rank's host. Collective."""
        others = [self._channels[rank].host for rank in sorted(self._channels)]
        return self.broadcast([socket.gethostname(), *others])

    def is_on_one_machine(self) -> bool:
        """Collective."""
        return bool(self.broadcast(all(channel.local_address == LOOPBACK for channel in self._channels.values())))

    def address_between_hosts(self) -> str | None:
        """This host's end of a connection that joins two of the job's hosts. None if there is only one. Collective."""
        hosts, rank = self.hosts(), self._info.rank
        elsewhere = [other for other, host in enumerate(hosts) if host != hosts[0]]
        if not elsewhere:
            return None
        # Rank 0's neighbours may have reached it through the loopback interface, so it tells them.
        of_first_host = self.broadcast(self._channels[elsewhere[0]].local_address if rank == 0 else None)
        return self._channels[0].local_address if rank in elsewhere else of_first_host

    def broadcast(self, value: Any) -> Any:
        """Rank 0's `value`, as JSON carries it. Collective."""
        if self._info.rank:
            return self._broadcasts.get()
        for channel in self._channels.values():
            channel.send(broadcast=value)
        return value

    def heartbeat(self, stall_minutes: float | None = None) -> None:
        """Note progress. The job ends if no more is noted within `stall_minutes`, or the last such limit."""
        self._progress_tick = self._tick
        self._stall_minutes = stall_minutes or self._stall_minutes

    def run(self, work: Callable[[], None]) -> NoReturn:
        try:
            work()
        except (UserError, OSError) as error:
            if isinstance(error, UserError) or error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT):
                # A Slurm job is requeued after 1, and not after 2.
                self._fail(1 if is_transient(error) else 2, f"Error: {error}")
            self._crash()
        except BaseException:
            self._crash()
        if self._info.rank:
            self._channels[0].send(finished=True)
            threading.Event().wait()
        for _ in self._channels:
            self._finished.get()
        self._end(0)

    def _crash(self) -> NoReturn:
        report = f"Rank {self._info.rank} on {socket.gethostname()} failed:\n{traceback.format_exc().rstrip()}"
        time.sleep(PEER_ERROR_DELAY_SECONDS if self._channels else 0)
        self._fail(1, report)

    def _fail(self, code: int, message: str) -> NoReturn:
        if self._info.rank:
            self._channels[0].send(failed=code, message=message)
            time.sleep(ANSWER_SECONDS)  # rank 0 prints the message and ends this process
        self._end(code, message)

    def _watch(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, channel in self._channels.items():
            selector.register(channel, selectors.EVENT_READ, rank)
        ticked = time.monotonic()
        while True:
            for key, _ in selector.select(TICK_SECONDS):
                self._listen_to(key.data)
            if time.monotonic() - ticked < TICK_SECONDS:
                continue
            ticked, self._tick = time.monotonic(), self._tick + 1
            for channel in self._channels.values():
                channel.send(alive=True)
            # Rank 0 knows which ranks are silent, so the others let it report first.
            grace = ANSWER_SECONDS if self._info.rank else 0
            if (self._tick - self._progress_tick) * TICK_SECONDS > self._stall_minutes * 60 + grace:
                self._stalled()

    def _listen_to(self, rank: int) -> None:
        messages = self._channels[rank].receive()
        if messages is None:
            self._lost(
                f"Rank {rank} died or its node was lost. If no other message gives a cause, it may have run out of "
                "memory."
            )
        self._heard_at[rank] = self._tick
        for message in messages:
            if "broadcast" in message:
                self._broadcasts.put(message["broadcast"])
            elif "finished" in message:
                self._finished.put(rank)
            elif "failed" in message:
                self._end(message["failed"], message["message"])
            elif "exit" in message:
                self._end(message["exit"])

    def _stalled(self) -> NoReturn:
        silent = [str(rank) for rank, tick in self._heard_at.items() if self._tick - tick > SILENT_TICKS]
        message = f"The job made no progress for {self._stall_minutes:g} minutes (train.stall_minutes)."
        if silent:
            self._lost(f"{message} Rank {', '.join(silent)} does not respond.")
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        self._end(1, f"Error: {message} Rank {self._info.rank} was at:\n{stack.rstrip()}")

    def _lost(self, message: str) -> NoReturn:
        # If rank 0 is lost, rank 1 prints the message, and the others wait for it.
        time.sleep(PEER_ERROR_DELAY_SECONDS if self._info.rank > 1 else 0)
        self._end(1, f"Error: {message}" if self._info.rank <= 1 else "")

    def _end(self, code: int, message: str = "") -> NoReturn:
        self._ending.acquire()
        with suppress(OSError):  # the log may lie on the disk that is full
            if message:
                print(("\n" if sys.stderr.isatty() else "") + message, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        try:
            for callback in self.on_exit if self._info.rank == 0 else []:
                callback(code)
        finally:
            for channel in self._channels.values() if self._info.rank == 0 else []:
                channel.send(exit=code)
            # sys.exit could hang, because another thread may be waiting in a collective forever.
            os._exit(code)
