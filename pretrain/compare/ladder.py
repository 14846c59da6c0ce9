"""Compares two variants by fits of loss against cost. docs/explanation/comparisons.md has the method."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from pretrain.common.errors import UserError
from pretrain.compare.curves import Curve
from pretrain.compare.intervals import Estimate, half_width, mean_of

COSTS = ("FLOPs", "tokens", "seconds")
MAX_EXPONENT = 1.0


class Outcome(NamedTuple):
    """One finished run."""

    rung: Hashable
    seed: int
    cost: float
    loss: float


class Multiplier(NamedTuple):
    """The baseline's cost divided by the candidate's, with its 95% interval."""

    ratio: float
    low: float | None
    high: float | None


def outcomes(runs: Sequence[Curve], cost: str) -> list[Outcome]:
    found = []
    for run in runs:
        tokens, seconds = float(run.tokens[-1]), 0 if run.seconds is None else float(run.seconds[-1])
        spent = {"FLOPs": tokens * (run.flops_per_token or 0), "tokens": tokens, "seconds": seconds}[cost]
        if run.finished and run.config and spent:
            found.append(Outcome((run.config.model.architecture, tokens), run.config.seed, spent, float(run.loss[-1])))
    return found


def frontier(runs: Sequence[Outcome]) -> list[list[Outcome]]:
    """The rungs, cheapest first, without those that a rung of no greater cost beats."""
    rungs = defaultdict(list)
    for run in runs:
        rungs[run.rung].append(run)
    kept: list[list[Outcome]] = []
    for rung in sorted(rungs.values(), key=lambda rung: (np.mean([run.cost for run in rung]), _mean_loss(rung))):
        if not kept or _mean_loss(rung) < _mean_loss(kept[-1]):
            kept.append(rung)
    return kept


def _mean_loss(rung: Sequence[Outcome]) -> float:
    return float(np.mean([run.loss for run in rung]))


def _bend(x: np.ndarray, exponent: float) -> np.ndarray:
    """(1 − exp(−exponent·x)) / exponent, which is x itself at an exponent of 0."""
    return x * special.exprel(-exponent * x)


class PowerLaw:
    """Least squares for `loss = floor + A·cost^(−exponent)`, written so that it stays regular as the exponent nears 0.

    Two rungs cannot show a bend, so they get that limit, a straight line in log cost.
    """

    def __init__(self, runs: Sequence[Outcome]) -> None:
        logs, self._losses = np.log([run.cost for run in runs]), np.array([run.loss for run in runs])
        self._centre, self._x = logs.mean(), logs - logs.mean()
        self._bends, self.exponent = len({run.rung for run in runs}) > 2, 0.0
        if self._bends:
            options = {"bounds": (0, MAX_EXPONENT), "method": "bounded", "options": {"xatol": 1e-10}}
            self.exponent = float(optimize.minimize_scalar(lambda value: self._solve(value)[1], **options).x)
        (self._level, self._slope), self._squared_error = self._solve(self.exponent)

    def loss_at(self, cost: np.ndarray) -> np.ndarray:
        return self._level + self._slope * _bend(np.log(cost) - self._centre, self.exponent)

    def log_cost_to(self, loss: float) -> Estimate:
        """Its variance comes from the residuals, by the delta method."""
        bent = (loss - self._level) / self._slope if self._slope < 0 else math.inf
        if not (math.isfinite(bent) and self.exponent * bent < 1):
            raise UserError(f"A fitted curve never falls to loss {loss:.3f}. Add rungs or seeds.")
        x = -math.log1p(-self.exponent * bent) / self.exponent if self.exponent else bent
        design = self._gradients(self._x)
        if (freedom := len(design) - design.shape[1]) < 1:
            return Estimate(self._centre + x)
        leverage = np.square(self._gradients(np.array([x])) @ np.linalg.pinv(design)).sum()
        steepness = self._slope * math.exp(-self.exponent * x)
        return Estimate(self._centre + x, float(self._squared_error / freedom * leverage / steepness**2), freedom)

    def _solve(self, exponent: float) -> tuple[np.ndarray, float]:
        design = np.stack([np.ones_like(self._x), _bend(self._x, exponent)], axis=1)
        coefficients = np.linalg.lstsq(design, self._losses)[0]
        return coefficients, float(np.square(design @ coefficients - self._losses).sum())

    def _gradients(self, x: np.ndarray) -> np.ndarray:
        """Of the fitted loss with respect to each parameter, up to a factor."""
        by_exponent = (_bend(x, self.exponent + 1e-4) - _bend(x, self.exponent - 1e-4)) / 2e-4
        return np.stack([np.ones_like(x), _bend(x, self.exponent), *([by_exponent] if self._bends else [])], axis=1)


def shared_loss(baseline: Sequence[Outcome], candidate: Sequence[Outcome]) -> float:
    """The lowest loss that both reach."""
    return max(_mean_loss(_fittable(side)[-1]) for side in (baseline, candidate))


def multiplier(baseline: Sequence[Outcome], candidate: Sequence[Outcome], loss: float) -> Multiplier:
    first, second = (_log_cost_to(loss, _fittable(side)) for side in (baseline, candidate))
    ratio, reach = math.exp(first.value - second.value), half_width(first, second)
    if reach is None or reach > math.log(1e6):
        return Multiplier(ratio, None, None)
    return Multiplier(ratio, ratio / math.exp(reach), ratio * math.exp(reach))


def _fittable(runs: Sequence[Outcome]) -> list[list[Outcome]]:
    if len(rungs := frontier(runs)) < 2:
        raise UserError("A fit needs two finished rungs of which the costlier has the lower loss.")
    return rungs


def _log_cost_to(loss: float, rungs: list[list[Outcome]]) -> Estimate:
    if loss > _mean_loss(rungs[0]):
        raise UserError("The two ladders' losses do not overlap, and curves are never extrapolated. Add rungs.")
    runs, seeds = [run for rung in rungs for run in rung], [{run.seed for run in rung} for rung in rungs]
    if len(seeds[0]) == 1 or any(of_rung != seeds[0] for of_rung in seeds):
        return PowerLaw(runs).log_cost_to(loss)
    # A seed's luck carries over from rung to rung, so its runs are one sample and not several.
    fits = [PowerLaw([run for run in runs if run.seed == seed]) for seed in sorted(seeds[0])]
    return mean_of([fit.log_cost_to(loss).value for fit in fits])
