"""Welch's 95% interval for the difference of two estimates."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    value: float
    variance: float = 0.0
    # Degrees of freedom. With none, the variance is unknown.
    freedom: int = 0


def mean_of(samples: ArrayLike) -> Estimate:
    values = np.asarray(samples, float)
    variance = values.var(ddof=1) / len(values) if len(values) > 1 else 0.0
    return Estimate(float(values.mean()), float(variance), len(values) - 1)


def half_width(first: Estimate, second: Estimate) -> float | None:
    if not (first.freedom and second.freedom):
        return None
    if (variance := first.variance + second.variance) < 1e-24:
        return 0.0
    freedom = variance**2 / (first.variance**2 / first.freedom + second.variance**2 / second.freedom)
    return float(stats.t.ppf(0.975, freedom) * math.sqrt(variance))
