"""The plots of a grid search, a ladder, and scores along runs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullLocator

from pretrain.compare import ladder
from pretrain.compare.comparable import scale_notes
from pretrain.compare.curves import Curve
from pretrain.report.figures import Plot, panels, use_log_x
from pretrain.report.results import metric_label, score
from pretrain.study.gather import Group
from pretrain.study.grid import axis_name, describe
from pretrain.study.tuning import Search

SHOWN_ABOVE_WINNERS = 1.5


def tuning_plot(searches: Mapping[str, Search]) -> Plot:
    """The searches must have the same numeric axes, up to the keys that only some of them use."""
    columns = max(len(search.numeric_axes) for search in searches.values())
    figure, all_axes = panels(columns, size=(4.6, 4.2))
    lines, winners = [], [search.best.loss or 0 for search in searches.values() if search.best]
    for index, search in enumerate(searches.values()):
        drawn = [
            _draw_axis(axes, search, axis, f"C{index % 10}")
            for axes, axis in zip(all_axes, search.numeric_axes, strict=False)
        ]
        lines.append(drawn[0])
    for column, axes in enumerate(all_axes):
        pairs = [(search, search.numeric_axes[column]) for search in searches.values()]
        values = sorted({value for search, axis in pairs for value in search.values(axis)})
        axes.set(xscale="log" if values[0] > 0 else "linear", ylabel="final validation loss")
        # A run that blew up without overflowing would flatten all the others.
        if winners and axes.get_ylim()[1] > max(winners) + SHOWN_ABOVE_WINNERS:
            axes.set_ylim(min(winners) - 0.05 * SHOWN_ABOVE_WINNERS, max(winners) + SHOWN_ABOVE_WINNERS)
        axes.set_xlabel(max((axis_name(axis) for _, axis in pairs), key=len))
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.25)
    figure.legend(lines, list(searches), loc="outside lower center", frameon=False, ncols=columns)
    figure.suptitle("Lines: the best loss at each value. Star: the winner. Cross: diverged.", fontsize=9.5)
    rows = [
        (name, describe(point), "diverged" if loss == math.inf else loss)
        for name, search in searches.items()
        for point, loss in search.scores
    ]
    return Plot(figure, [("variant", "point", "validation loss"), *rows])


def _draw_axis(axes: Axes, search: Search, axis: str, color: str) -> Line2D:
    ended = [(point[axis], loss) for point, loss in search.scores if loss is not None]
    finite = [(value, loss) for value, loss in ended if loss < math.inf]
    values = sorted({value for value, _ in finite})
    axes.plot([value for value, _ in finite], [loss for _, loss in finite], ".", color=color, alpha=0.3)
    for value in {value for value, loss in ended if loss == math.inf}:
        axes.plot([value], [0.98], "x", color=color, transform=axes.get_xaxis_transform(), scaley=False)
    if search.best:
        axes.plot([search.best.point[axis]], [search.best.loss or 0], "*", color=color, markersize=11)
    return axes.plot(values, [min(loss for at, loss in finite if at == value) for value in values], color=color)[0]


def ladder_plot(sides: Mapping[str, Sequence[Curve]]) -> Plot:
    figure, all_axes = panels(len(ladder.COSTS), size=(3.6, 3.9))
    rows: list[Sequence[object]] = [("variant", "kind of cost", "seed", "cost", "loss", "fitted")]
    lines, metric = dict[str, Line2D](), next(iter(sides.values()))[0].metric
    for axes, cost in zip(all_axes, ladder.COSTS, strict=True):
        for index, (name, curves) in enumerate(sides.items()):
            runs, color = ladder.outcomes(curves, cost), f"C{index % 10}"
            rungs = ladder.frontier(runs)
            fitted = [run for rung in rungs for run in rung]
            for shown, fill in (([run for run in runs if run not in fitted], "none"), (fitted, color)):
                dots = axes.plot([r.cost for r in shown], [r.loss for r in shown], "o", color=color, mfc=fill, ms=4)
            lines[name] = dots[0]
            if len(rungs) > 1:
                costs = np.geomspace(min(run.cost for run in fitted), max(run.cost for run in fitted))
                axes.plot(costs, ladder.PowerLaw(fitted).loss_at(costs), color=color, linewidth=1)
            rows += [(name, cost, run.seed, run.cost, run.loss, run in fitted) for run in runs]
        axes.set(xlabel=cost, ylabel=f"final {metric} loss")
        use_log_x(axes)
        axes.grid(alpha=0.25)
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", frameon=False, ncols=2)
    notes = scale_notes([curve for curves in sides.values() for curve in curves])
    title = "\n".join(["Hollow points are beaten by a rung of no greater cost, and are not fitted.", *notes])
    figure.suptitle(title, fontsize=9.5)
    return Plot(figure, rows)


def scores_plot(groups: Sequence[Group], column: tuple[str, ...]) -> Plot:
    """One task's score along the runs. A line joins the means of the seeds."""
    figure, (axes,) = panels(1, size=(6.4, 4.0))
    rows: list[Sequence[object]] = [("variant", "tokens", "score")]
    lines = dict[str, Line2D]()
    for index, group in enumerate(groups):
        by_tokens = defaultdict(list)
        for result in (*group.earlier_evals, *group.evals):
            tokens = (result["training_state"] or {}).get("tokens")
            if isinstance(tokens, int) and (found := score(result["results"], *column)):
                by_tokens[tokens].append(found.value)
        points, color = (
            sorted((tokens, value) for tokens, values in by_tokens.items() for value in values),
            f"C{index % 10}",
        )
        axes.plot([tokens for tokens, _ in points], [value for _, value in points], ".", color=color)
        (lines[group.name],) = axes.plot(
            sorted(by_tokens), [np.mean(by_tokens[x]) for x in sorted(by_tokens)], color=color
        )
        rows += [(group.name, *point) for point in points]
    axes.set(xlabel="tokens", ylabel=f"{column[0]} {metric_label(*column[1:])}")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", frameon=False, ncols=2)
    return Plot(figure, rows)
