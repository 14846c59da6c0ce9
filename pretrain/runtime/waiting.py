"""Tells the time that a rank waits for the others from the time that it spends on its own, by sampling its stack.

Timers cannot do that, because collectives are spread through the step and through other people's code.
"""

import functools
import gc
import linecache
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

SAMPLE_SECONDS = 0.05
_sampling = threading.Lock()


@contextmanager
def current_frames() -> Iterator[dict[int, FrameType]]:
    """By thread. Python 3.11 can deadlock if it collects garbage while it lists them (CPython's issue 106883)."""
    with _sampling:
        if must_pause := sys.version_info < (3, 12) and gc.isenabled():
            gc.disable()
        frames = sys._current_frames()
        if must_pause:
            gc.enable()
        yield frames
        # This frame is among them, and that cycle would keep the others' tensors alive.
        frames.clear()


class Sample(NamedTuple):
    waits_for_peers: bool
    # Such as the loader or the tables' update.
    waits_for_own_thread: bool


def sample() -> Sample:
    """Of the main thread. It waits for its peers in a collective, or through another thread that is in one."""
    with current_frames() as frames:
        places = {thread: (frame.f_code.co_filename, frame.f_lineno or 0) for thread, frame in frames.items()}
    file, line = places[threading.main_thread().ident or 0]
    if file != threading.__file__:
        return Sample(_is_wait(file, line), False)
    waits_for_peers = any(_is_wait(*place) for place in places.values())
    return Sample(waits_for_peers, not waits_for_peers)


@functools.cache
def _is_wait(file: str, line: int) -> bool:
    """A call into C has no frame, so its caller's line decides. On a GPU, the host waits when it reads a result."""
    text = linecache.getline(file, line)
    return file.endswith("distributed_c10d.py") or ".wait()" in text or ".cpu()" in text


class OwnTime:
    def __init__(self) -> None:
        self._totals = self._taken = 0.0, 0.0
        threading.Thread(target=self._sample, daemon=True).start()

    def take(self) -> tuple[float, float]:
        """The seconds since the last call in which this rank did not wait for another, and those of them held up.

        Once a GPU's queue is full, its host waits for the others in any launch, and so only the second tells.
        """
        before, self._taken = self._taken, self._totals
        return self._taken[0] - before[0], self._taken[1] - before[1]

    def _sample(self) -> None:
        while True:
            start = time.monotonic()
            time.sleep(SAMPLE_SECONDS)
            # A late wake-up means that the process was paused or starved, wherever it stood.
            late, found, (own, held_up) = time.monotonic() - start - SAMPLE_SECONDS, sample(), self._totals
            own += late + (0 if found.waits_for_peers else SAMPLE_SECONDS)
            self._totals = own, held_up + late + (SAMPLE_SECONDS if found.waits_for_own_thread else 0)
