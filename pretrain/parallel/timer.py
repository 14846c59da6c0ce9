"""Where a step's time goes, measured without ever waiting for the device."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import record_function

OTHER = "other"


class HostEvent:
    """Like `torch.cuda.Event`, for a device that has no queue."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later._time - self._time)


class PhaseTimer:
    """On a GPU it times the main stream. So a phase costs only as much as it keeps that stream from other work."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        # Each event starts a phase, which lasts until the next event.
        self._events: deque[tuple[Any, str]] = deque()
        self._switch_to(OTHER)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time spent in a nested phase counts only for the nested phase."""
        outer = self.current
        self._switch_to(name)
        with record_function(name):
            yield
        self._switch_to(outer)

    def take(self) -> dict[str, float]:
        """Seconds by phase since the last call. What the device has not reached yet is left for the next call."""
        self._switch_to(self.current)
        seconds: dict[str, float] = defaultdict(float)
        while len(self._events) > 1 and self._events[1][0].query():
            start, name = self._events.popleft()
            seconds[name] += start.elapsed_time(self._events[0][0]) / 1000
        return dict(seconds)

    def _switch_to(self, name: str) -> None:
        self.current = name
        if self._on_gpu:
            self._events.append((torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)), name))
        else:
            self._events.append((HostEvent(), name))
