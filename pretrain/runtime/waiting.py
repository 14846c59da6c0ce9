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


def is_waiting_for_peers() -> bool:
    """Whether the main thread is in a collective, or waits for another thread that is."""
    with current_frames() as frames:
        places = {thread: (frame.f_code.co_filename, frame.f_lineno or 0) for thread, frame in frames.items()}
    file, line = places[threading.main_thread().ident or 0]
    return any(_is_wait(*place) for place in places.values()) if file == threading.__file__ else _is_wait(file, line)


@functools.cache
def _is_wait(file: str, line: int) -> bool:
    """A call into C has no frame, so its caller's line decides. On a GPU, the host waits when it reads a result."""
    text = linecache.getline(file, line)
    return file.endswith("distributed_c10d.py") or ".wait()" in text or ".cpu()" in text


class OwnTime:
    def __init__(self) -> None:
        self._total = self._taken = 0.0
        threading.Thread(target=self._sample, daemon=True).start()

    def take(self) -> float:
        """The seconds since the last call in which this rank was not waiting for another."""
        before, self._taken = self._taken, self._total
        return self._taken - before

    def _sample(self) -> None:
        while True:
            start = time.monotonic()
            time.sleep(SAMPLE_SECONDS)
            # A late wake-up means that the process was paused or starved, wherever it stood.
            self._total += time.monotonic() - start - (SAMPLE_SECONDS if is_waiting_for_peers() else 0)
