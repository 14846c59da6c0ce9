"""Finds the ranks that keep the others waiting, from the times that each reports with every step."""

import numpy as np

# A rank is slow if it costs this share of the time in two windows in a row.
SLOW_SHARE = 0.2
WINDOW_SECONDS, WINDOW_STEPS = 5.0, 3
# A GPU's attention takes longer over longer documents, and it takes this many steps for that to even out.
UNEVEN_WINDOW_STEPS = 64


def delays(times: np.ndarray) -> np.ndarray:
    """From [ranks, kinds] of their own seconds: how much longer each rank took than a usual one, at worst."""
    usual = np.sort(times, axis=0)[(len(times) - 1) // 2]
    return np.asarray((times - usual).max(axis=1).clip(min=0))


class SlowRanks:
    def __init__(self, is_work_uneven: bool = False) -> None:
        self._window_steps = UNEVEN_WINDOW_STEPS if is_work_uneven else WINDOW_STEPS
        # By rank, the share of the last window that the others waited for it.
        self.slow: dict[int, float] = {}
        self._suspects: set[int] = set()
        self._times, self._seconds, self._steps = np.zeros((1, 1)), 0.0, 0

    def add(self, times: np.ndarray, wall_seconds: float) -> bool:
        """Returns whether other ranks are slow now than before."""
        self._times, self._seconds, self._steps = self._times + times, self._seconds + wall_seconds, self._steps + 1
        if self._seconds < WINDOW_SECONDS or self._steps < self._window_steps:
            return False
        shares, before = np.minimum(delays(self._times) / self._seconds, 1), set(self.slow)
        # Less is enough to stay slow, so that a rank near the bound is not named again and again.
        found = {rank for rank, share in enumerate(shares) if share > SLOW_SHARE / (2 if rank in before else 1)}
        self.slow = {rank: round(float(shares[rank]), 2) for rank in sorted(found & self._suspects)}
        self._suspects = found
        self._times, self._seconds, self._steps = np.zeros((1, 1)), 0.0, 0
        return set(self.slow) != before

    def blame(self, seconds: dict[str, float], times: np.ndarray) -> dict[str, float]:
        """A step's phases, with the wait for slow ranks taken out of the longest ones, which is where it landed."""
        if not self.slow:
            return seconds
        lengths = np.sort(list(seconds.values()))[::-1]
        waited = min(float(delays(times)[list(self.slow)].max()), float(lengths.sum()))
        level = float(((lengths.cumsum() - waited) / np.arange(1, len(lengths) + 1)).max())
        return {phase: min(value, level) for phase, value in seconds.items()} | {"slow_ranks": waited}
