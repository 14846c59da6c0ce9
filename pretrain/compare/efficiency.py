"""What two sets of runs spend to reach the same loss. docs/explanation/comparisons.md gives the method."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, stats

from pretrain.common.errors import UserError
from pretrain.compare.comparable import repeated_seeds, require_one_scale, require_seeds, scale_notes, setting_notes
from pretrain.compare.curves import Curve
from pretrain.compare.intervals import half_width, mean_of

LEVELS = 50
# Training loss is averaged over the points within this fraction of a point's tokens on either side.
SMOOTHING = 0.05
FEW_POINTS = 5
FINISHED_RUNS, WITHIN_RUNS = "finished runs", "within runs"


class Monotone(NamedTuple):
    """A strictly falling curve through a run's smoothed loss."""

    run: Curve
    log_tokens: np.ndarray
    loss: np.ndarray

    def tokens_to(self, loss: float) -> float:
        return math.exp(np.interp(-loss, -self.loss, self.log_tokens))

    def seconds_to(self, loss: float) -> float | None:
        return (
            None
            if self.run.seconds is None
            else float(np.interp(self.tokens_to(loss), self.run.tokens, self.run.seconds))
        )

    def flops_to(self, loss: float) -> float | None:
        return self.run.flops_per_token and self.run.flops_per_token * self.tokens_to(loss)


def monotone(run: Curve) -> Monotone:
    log_tokens, loss = np.log(run.tokens), run.loss
    if run.metric == "training":
        # Tokens are averaged along with the loss, so that a window cut short by the run's end adds no bias.
        first, last = (np.searchsorted(log_tokens, log_tokens + reach) for reach in (-SMOOTHING, SMOOTHING))
        sums = np.cumsum([[0, *log_tokens], [0, *loss]], axis=1)
        log_tokens, loss = (sums[:, last] - sums[:, first]) / (last - first)
    fit = optimize.isotonic_regression(loss, increasing=False)
    starts = fit.blocks[:-1]
    return Monotone(run, np.add.reduceat(log_tokens, starts) / np.diff(fit.blocks), fit.x[starts])


class Comparison(NamedTuple):
    result: dict[str, Any]
    # The curves that it was read from.
    baseline: Sequence[Curve]
    candidate: Sequence[Curve]


def compare(baseline: Sequence[Curve], candidate: Sequence[Curve], loss: float | None = None) -> Comparison:
    """From finished runs of several budgets if both sides have them, and otherwise from within the runs."""
    sides, everyone = {"baseline": baseline, "candidate": candidate}, [*baseline, *candidate]
    for name, side in sides.items():
        require_seeds(side, name, several_budgets=True)
    require_one_scale(everyone)
    warnings = scale_notes(everyone) + setting_notes(everyone) + (repeated_seeds(baseline) or repeated_seeds(candidate))
    ends = [_over_budgets(side) for side in sides.values()]
    if all(ends):
        try:
            return _compare(ends[0], ends[1], loss, FINISHED_RUNS, warnings)
        except UserError:
            if loss is not None:
                raise
            warnings.append("The two sides' final losses do not overlap. Add a longer and a shorter budget.")
    first, second = _longest(baseline), _longest(candidate)
    for name, side in zip(sides, (first, second), strict=True):
        require_seeds(side, name, several_budgets=False)
    warnings += [f"{run.name} has not finished." for run in (*first, *second) if run.status and not run.finished]
    if (points := min(len(run.loss) for run in (*first, *second))) < FEW_POINTS:
        warnings.append(f"A curve has only {points} points, so this ratio is rough. Compare the final losses instead.")
    return _compare(first, second, loss, WITHIN_RUNS, warnings)


def _budgets_by_seed(runs: Sequence[Curve]) -> list[list[Curve]]:
    """Each seed's runs, shortest first."""
    alike: dict[object, dict[int, Curve]] = defaultdict(dict)
    for number, run in enumerate(runs):
        config = run.config
        key: object = ("seed", config.seed) if config else number
        budget = config.total_steps if config else 0
        alike[number if budget in alike[key] else key][budget] = run
    return [[budgets[budget] for budget in sorted(budgets)] for budgets in alike.values()]


def _longest(runs: Sequence[Curve]) -> list[Curve]:
    """Of each seed's finished runs, if it has any."""
    return [([run for run in budgets if run.finished] or budgets)[-1] for budgets in _budgets_by_seed(runs)]


def _over_budgets(runs: Sequence[Curve]) -> list[Curve]:
    """For each seed with several budgets, a curve through their final losses."""
    curves = []
    for budgets in _budgets_by_seed([run for run in runs if run.finished and run.metric != "training"]):
        if len(budgets) > 1:
            tokens, loss = np.array([(run.tokens[-1], run.loss[-1]) for run in budgets]).T
            seconds = np.array([run.seconds[-1] for run in budgets if run.seconds is not None])
            timed = seconds if len(seconds) == len(budgets) else None
            curves.append(dataclasses.replace(budgets[-1], tokens=tokens, loss=loss, seconds=timed))
    return curves


def _compare(
    baseline: Sequence[Curve], candidate: Sequence[Curve], loss: float | None, method: str, warnings: list[str]
) -> Comparison:
    sides = [monotone(run) for run in baseline], [monotone(run) for run in candidate]
    everyone = [*sides[0], *sides[1]]
    worst_end, best_start = max(everyone, key=lambda fit: fit.loss[-1]), min(everyone, key=lambda fit: fit.loss[0])
    lowest, highest = float(worst_end.loss[-1]), float(best_start.loss[0])
    if lowest > highest or len(worst_end.loss) < 2:
        raise UserError(
            f"The loss curves do not overlap: {worst_end.run.name} gets no lower than {lowest:.4f}, and "
            f"{best_start.run.name} starts at {highest:.4f}. Curves are never extrapolated, so train longer or "
            "validate earlier."
        )
    if loss is not None and not lowest - 1e-9 <= loss <= highest + 1e-9:
        raise UserError(
            f"Not every run passes through loss {loss:g}, and curves are never extrapolated. Choose --loss from "
            f"{math.ceil(lowest * 1e4) / 1e4} to {math.floor(highest * 1e4) / 1e4}."
        )
    chosen = _at(lowest if loss is None else loss, *sides)
    result = {
        "format_version": 1,
        "method": method,
        "metric": baseline[0].metric,
        "baseline": [run.name for run in baseline],
        "candidate": [run.name for run in candidate],
        **chosen,
        "tokens_saved": 1 - 1 / chosen["ratio"],
        "confirming_tokens": math.ceil(chosen["candidate_tokens"]),
        "warnings": warnings,
        **(_what_is_sound(chosen, loss is None, baseline, candidate) if method == WITHIN_RUNS else {}),
        "curve": [_at(level, *sides) for level in np.linspace(highest, lowest, LEVELS).tolist()],
    }
    return Comparison(result, baseline, candidate)


def _what_is_sound(
    point: dict[str, Any], is_at_the_end: bool, baseline: Sequence[Curve], candidate: Sequence[Curve]
) -> dict[str, Any]:
    """The side that passes the other's final loss does so before its rate has decayed, so its lead is understated."""
    ends = [
        {
            "tokens": float(stats.gmean([run.tokens[-1] for run in side])),
            "loss": float(np.mean([monotone(run).loss[-1] for run in side])),
        }
        for side in (baseline, candidate)
    ]
    has_ended = all(run.finished or not run.status for run in (*baseline, *candidate))
    bound = "lower" if ends[1]["loss"] <= ends[0]["loss"] else "upper"
    return {
        "final": dict(zip(("baseline", "candidate"), ends, strict=True)),
        "bound": bound if is_at_the_end and has_ended else None,
        # Short enough that the better side should end above the other's present loss.
        "settling_tokens": math.ceil(min(point["baseline_tokens"], point["candidate_tokens"]) / 2),
    }


def _at(loss: float, baseline: list[Monotone], candidate: list[Monotone]) -> dict[str, Any]:
    point: dict[str, Any] = {"loss": loss}
    for key, spent in (("ratio", "tokens_to"), ("flops_ratio", "flops_to"), ("seconds_ratio", "seconds_to")):
        costs = [[getattr(fit, spent)(loss) for fit in side] for side in (baseline, candidate)]
        point[key] = float(stats.gmean(costs[0]) / stats.gmean(costs[1])) if all(costs[0] + costs[1]) else None
    logs = [np.log([fit.tokens_to(loss) for fit in side]) for side in (baseline, candidate)]
    reach = half_width(*map(mean_of, logs))
    point |= {"baseline_tokens": math.exp(logs[0].mean()), "candidate_tokens": math.exp(logs[1].mean())}
    bounds = (None, None) if reach is None else (point["ratio"] / math.exp(reach), point["ratio"] * math.exp(reach))
    return point | dict(zip(("low", "high"), bounds, strict=True))
