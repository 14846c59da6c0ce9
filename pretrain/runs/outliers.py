"""`optimizer.skip_spikes`: whether a step's loss or gradient norm lies far above those of the last steps."""

import math
from collections.abc import Sequence

import numpy as np

# OLMo-core's window and bound. Outliers stay in the window, so a lasting rise stops counting after three steps.
WINDOW_STEPS, DEVIATIONS = 128, 6.0
FEWEST_STEPS = 32
# It must also be this multiple of the mean loss or norm. Healthy runs have single norms of tens of times the mean.
SMALLEST_RATIOS = np.array([1.1, 50.0])


class Outliers:
    def __init__(self, recent: Sequence[Sequence[float]] = ()) -> None:
        self._values = np.array(recent, np.float64).reshape(-1, 2)

    @property
    def recent(self) -> list[list[float]]:
        return list(self._values.tolist())

    def is_outlier(self, loss: float, grad_norm: float) -> bool:
        if len(self._values) < FEWEST_STEPS:
            return False
        mean = self._values.mean(0)
        bounds = np.maximum(mean + DEVIATIONS * self._values.std(0), SMALLEST_RATIOS * mean)
        return bool(loss > bounds[0] or grad_norm > bounds[1])

    def add(self, loss: float, grad_norm: float) -> None:
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self._values = np.concatenate([self._values[1 - WINDOW_STEPS :], [[loss, grad_norm]]])
