"""Ends the whole job, with one message, when any rank fails, dies or stalls.

Collectives cannot do this, because a rank that waits in one never learns why its peer is not coming.
"""

import faulthandler
import os
import queue
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from pretrain.common.errors import UserError, is_disk_full, is_transient
from pretrain.runtime.evidence import Evidence
from pretrain.runtime.rank_info import RankInfo, node_name
from pretrain.runtime.rendezvous import LOOPBACK, Channel
from pretrain.runtime.waiting import current_frames, sample

TICK_SECONDS = 0.5
# A rank's death makes its peers' collectives raise. They wait this long, so that the death is what gets reported.
PEER_ERROR_DELAY_SECONDS = 1.0
ANSWER_SECONDS = 8.0
SILENT_TICKS = 6
# How long the others wait while rank 0 reports the end.
ENDING_MINUTES = 1
# A call that waits for a GPU spins, and if it keeps the GIL no thread can report it. After this much CPU time without
# a tick, the kernel ends the process. A clock would also run while the job is suspended.
FROZEN_CPU_SECONDS = 1800


class Ending(NamedTuple):
    # 1 for what need not happen again, and 2 for a user's mistake.
    code: int
    message: str = ""
    # The nodes of the ranks that died, hung or crashed.
    nodes: Sequence[str] = ()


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
        # Rank 0 calls these however the job ends. If it is lost, its deputy calls the others in its place.
        self.on_exit: list[Callable[[Ending], object]] = []
        self.on_loss_of_rank_0: list[Callable[[Ending], object]] = []
        self.evidence = Evidence(info.rank)
        self.nodes = {info.rank: node_name()} | {rank: channel.node for rank, channel in channels.items() if rank}
        # By rank, the last tick at which it was waiting for the others.
        self._waited_at = dict.fromkeys([info.rank, *channels], 0)
        # By rank, how many collectives it has begun.
        self._collectives = dict.fromkeys(self._waited_at, 0)
        self.count_collectives: Callable[[], int] = lambda: 0
        self._rank_0_is_ending, self._deputy = False, 1
        faulthandler.register(signal.SIGPROF, sys.__stderr__ or 2, chain=True)
        threading.Thread(target=self._watch, daemon=True).start()

    def hosts(self) -> list[str]:
        """Each rank's host. Collective."""
        others = [self._channels[rank].host for rank in sorted(self._channels)]
        # On another node, since rank 0's may be lost whole.
        deputy = min((rank for rank, node in self.nodes.items() if node != node_name()), default=1)
        self.nodes[0], self._deputy = self.broadcast([node_name(), deputy])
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

    def excuse(self) -> None:
        """Rank 0 is waiting on purpose, so no rank has stalled."""
        self.heartbeat()
        for channel in self._channels.values():
            channel.send(excused=True)

    def guard(self, work: Callable[[], None]) -> None:
        """For any thread. An error ends the job."""
        try:
            work()
        except (UserError, OSError) as error:
            if isinstance(error, UserError) or error.filename or is_disk_full(error):
                self._fail(Ending(1 if is_transient(error) else 2, f"Error: {error}"))
            self._crash()
        except BaseException:
            self._crash()

    def run(self, work: Callable[[], None]) -> NoReturn:
        self.guard(work)
        if self._info.rank:
            self._channels[0].send(finished=True)
            threading.Event().wait()
        for _ in self._channels:
            self._finished.get()
        self._end(Ending(0))

    def _crash(self) -> NoReturn:
        report = f"{self._named([self._info.rank])} failed:\n{traceback.format_exc().rstrip()}"
        time.sleep(PEER_ERROR_DELAY_SECONDS if self._channels else 0)
        self._fail(Ending(1, report, [node_name()]))

    def _fail(self, ending: Ending) -> NoReturn:
        if self._info.rank:
            self._channels[0].send(failed=ending)
            time.sleep(ANSWER_SECONDS)  # rank 0 prints the message and ends this process
            if self._rank_0_is_ending:
                threading.Event().wait()
        self._end(ending)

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
            signal.setitimer(signal.ITIMER_PROF, FROZEN_CPU_SECONDS)
            if is_waiting := sample().waits_for_peers:
                self._waited_at[self._info.rank] = self._tick
            begun = self._collectives[self._info.rank] = self.count_collectives()
            for channel in self._channels.values():
                channel.send(waiting=is_waiting, collectives=begun)
            # Rank 0 knows which ranks are silent, so the others let it report first.
            grace = ANSWER_SECONDS if self._info.rank else 0
            if (self._tick - self._progress_tick) * TICK_SECONDS > self._stall_minutes * 60 + grace:
                self._stalled()

    def _listen_to(self, rank: int) -> None:
        messages = self._channels[rank].receive()
        if messages is None:
            self._lost(
                f"{self._named([rank])} died, or its node was lost. If no other message gives a cause, it may have "
                "run out of memory.",
                [rank],
            )
        self._heard_at[rank] = self._tick
        for message in messages:
            if "collectives" in message:
                self._collectives[rank] = message["collectives"]
                self._waited_at[rank] = self._tick if message["waiting"] else self._waited_at[rank]
            elif "broadcast" in message:
                self._broadcasts.put(message["broadcast"])
            elif "excused" in message:
                self.heartbeat()
            elif "finished" in message:
                self._finished.put(rank)
            elif "failed" in message:
                self._end(Ending(*message["failed"]))
            elif "ending" in message:
                self._rank_0_is_ending = True
                self.heartbeat(ENDING_MINUTES)
                if message["ending"] == 1:
                    self.evidence.leave()
            elif "exit" in message:
                self._end(Ending(message["exit"]))

    def _stalled(self) -> NoReturn:
        message = f"The job made no progress for {self._stall_minutes:g} minutes (train.stall_minutes)."
        if silent := self._not_since(self._heard_at):
            self._lost(f"{message} {self._named(silent)} does not respond.", silent)
        stuck = self._awaited() if self._info.rank == 0 else []
        message += f" {self._named(stuck)} hangs, and the others wait for it." if stuck else ""
        with current_frames() as frames:
            stack = "".join(traceback.format_stack(frames[threading.main_thread().ident or 0]))
        message += f" Rank {self._info.rank} was at:\n{stack.rstrip()}"
        self._end(Ending(1, f"Error: {message}", sorted({self.nodes[rank] for rank in stuck})))

    def _awaited(self) -> list[int]:
        """A rank that all others wait for is at fault. If many are busy, it is the code or the file system."""
        busy, fewest = self._not_since(self._waited_at), min(self._collectives.values())
        # A host with a GPU waits in some launch of a kernel, which looks busy. But it has begun more collectives.
        behind = sorted(rank for rank, begun in self._collectives.items() if begun == fewest)
        return next((ranks for ranks in (busy, behind) if 0 < 2 * len(ranks) <= self._info.ranks), [])

    def _not_since(self, ticks: dict[int, int]) -> list[int]:
        return sorted(rank for rank, tick in ticks.items() if self._tick - tick > SILENT_TICKS)

    def _named(self, ranks: Sequence[int]) -> str:
        return "Rank " + ", ".join(f"{rank} on {self.nodes.get(rank, 'the first node')}" for rank in ranks)

    def _lost(self, message: str, ranks: Sequence[int]) -> NoReturn:
        if self._rank_0_is_ending:
            self._end(Ending(1))
        ending = Ending(1, f"Error: {message}", sorted({self.nodes[rank] for rank in ranks if rank in self.nodes}))
        if self._info.rank in (0, self._deputy):
            self._end(ending, self.on_loss_of_rank_0)
        # The deputy reports the loss of rank 0, and a launcher may kill it once another rank has exited.
        self.evidence.leave()
        time.sleep(PEER_ERROR_DELAY_SECONDS)
        self._end(Ending(1))

    def _end(self, ending: Ending, in_place_of_rank_0: Sequence[Callable[[Ending], object]] = ()) -> NoReturn:
        self._ending.acquire()
        others = self._channels.values() if self._info.rank == 0 else ()
        for channel in others:
            channel.send(ending=ending.code)
        if ending.code == 1:
            self.evidence.leave()
            if ending.message and self.evidence.folder:
                where = f"\nThe ranks' stacks and flight records are in {self.evidence.folder}."
                ending = ending._replace(message=ending.message + where)
        with suppress(OSError):  # the log may lie on the disk that is full
            if ending.message:
                # Not to sys.stderr, which the main thread may have redirected.
                print(("\n" if os.isatty(2) else "") + ending.message, file=sys.__stderr__, flush=True)
            sys.stdout.flush()
            sys.stderr.flush()
        try:
            for callback in self.on_exit if self._info.rank == 0 else in_place_of_rank_0:
                callback(ending)
        finally:
            for channel in others:
                channel.send(exit=ending.code)
            # sys.exit could hang, because another thread may be waiting in a collective forever.
            os._exit(ending.code)
