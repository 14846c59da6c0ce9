"""Where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.profiler import record_function


class PhaseTimer:
    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._seconds: dict[str, float] = defaultdict(float)
        self.current = ""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time spent in a nested phase counts only for the nested phase."""
        self._synchronize()
        start, counted = time.perf_counter(), sum(self._seconds.values())
        outer, self.current = self.current, name
        with record_function(name):
            yield
            self._synchronize()
        self.current = outer
        self._seconds[name] += time.perf_counter() - start - (sum(self._seconds.values()) - counted)

    def take(self) -> dict[str, float]:
        """Seconds by phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
