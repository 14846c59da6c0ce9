"""The report's tables. A figure from the paper always stands in a column or row that says so."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.provenance import differences
from pretrain.compare import ladder
from pretrain.compare.comparable import scale_notes
from pretrain.compare.efficiency import FINISHED_RUNS, WITHIN_RUNS
from pretrain.compare.intervals import half_width, mean_of
from pretrain.report import paper
from pretrain.report.results import (
    AVERAGED,
    PAPER_SUITE,
    PERPLEXITIES,
    Score,
    average,
    length_label,
    metric_label,
    metrics_of,
    niah_caveats,
    ratio_text,
    score,
)
from pretrain.report.table import Table
from pretrain.study.gather import Group, Study
from pretrain.study.grid import describe
from pretrain.study.tuning import Search

NONE = "–"
SPREAD = "With several seeds, a cell is their mean ± their standard deviation."
SHARED_HARDWARE = "Times are comparable only if each run had the same hardware to itself."
METHODS = {
    FINISHED_RUNS: "Finished runs: interpolated between the final losses of several budgets.",
    WITHIN_RUNS: "Within runs: read from a run whose learning rate had not fully decayed, which gives only a bound. A "
    "ladder with several budgets gives the ratio.",
}


def _over_seeds(values: Sequence[float], digits: int) -> str:
    if not values:
        return NONE
    spread = f" ± {statistics.stdev(values):,.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):,.{digits}f}{spread}"


def _figure(value: float | None, unit: str = "") -> str:
    return NONE if value is None else f"{value:.2f}{unit}"


def _interval(low: float | None, high: float | None) -> str:
    return NONE if low is None or high is None else f"{low:.2f} to {high:.2f}"


def _loss_difference(group: Group, baseline: Group | None) -> str:
    if baseline is None or not (group.finished and baseline.finished):
        return NONE
    mean, other = (mean_of([curve.loss[-1] for curve in side.curves]) for side in (group, baseline))
    difference, reach = mean.value - other.value, half_width(mean, other)
    interval = "" if reach is None else f" ({difference - reach:.3f} to {difference + reach:.3f})"
    return f"{difference:.3f}{interval}".replace("-", "−")


def runs_table(study: Study, groups: Sequence[Group]) -> Table:
    rows, metric = [], groups[0].curves[0].metric
    for group in groups:
        size, tokens = group.curves[0].size, min(curve.tokens[-1] for curve in group.curves)
        sizes = [f"{n:,.0f}" for n in (len(group.curves), size.parameters, size.table_parameters, tokens)]
        loss = _over_seeds([curve.loss[-1] for curve in group.curves], 3)
        bits = _over_seeds([value for curve in group.curves if (value := curve.final_metric("bits_per_byte"))], 3)
        dead = any(curve.status.get("state") == "dead" for curve in group.curves)
        name = group.name + (f" (unfinished{', dead' if dead else ''})" if not group.finished else "")
        rows.append([name, *sizes, loss, bits, _loss_difference(group, study.baseline_of(group))])
    notes = [f"{SPREAD} The last column has Welch's 95% interval, where both sides have several seeds."]
    notes += ["The test text is held out from training, and no rate was chosen on it."] if metric == "test" else []
    notes += scale_notes([group.curves[0] for group in groups])
    header = ["variant", "seeds", "parameters", "in tables", "tokens", f"final {metric} loss", "bits per byte"]
    return Table([*header, "loss − baseline's"], rows, notes)


def sources_table(groups: Sequence[Group]) -> Table | None:
    """None unless some run has a blend."""
    losses = {group.name: [curve.final_metric("sources") or {} for curve in group.curves] for group in groups}
    if not any(len(run) > 1 for runs in losses.values() for run in runs):
        return None
    sources = list(dict.fromkeys(source for runs in losses.values() for run in runs for source in run))
    rows = [
        [name, *(_over_seeds([run[source] for run in runs if run.get(source)], 3) for source in sources)]
        for name, runs in losses.items()
    ]
    return Table(["variant", *sources], rows, [f"The final {groups[0].curves[0].metric} loss on each source."])


def tuning_table(searches: Mapping[str, Search]) -> Table:
    rows = []
    for name, search in searches.items():
        best = [describe(search.best.point), f"{search.best.loss:.3f}"] if search.best else [NONE, NONE]
        diverged = sum(score.loss == math.inf for score in search.scores)
        rows.append([name, str(len(search.scores)), str(diverged), *best])
    notes = ["Each point is one run with the variant's first seed. A rung with no search of its own uses one of these."]
    return Table(["variant", "points", "diverged", "winner", "validation loss"], rows, notes)


def efficiency_table(compared: Sequence[tuple[str, Group, dict[str, Any]]]) -> Table:
    papers = [paper.TOKEN_EFFICIENCY.get(paper.matching_preset(group.config) or "") for _, group, _ in compared]
    rows = [
        [
            name,
            group.baseline or "",
            result["method"],
            f"{result['loss']:.3f}",
            ratio_text(result) or NONE,
            _interval(result["low"], result["high"]) if result["method"] == FINISHED_RUNS else NONE,
            f"{result['tokens_saved']:.1%}".replace("-", "−") if result["method"] == FINISHED_RUNS else NONE,
            *(ratio_text(result, key) or NONE for key in ("flops_ratio", "seconds_ratio")),
            *([_figure(reported, "×")] if any(papers) else []),
        ]
        for (name, group, result), reported in zip(compared, papers, strict=True)
    ]
    header = ["variant", "baseline", "method", "at loss", "tokens", "95% interval", "tokens saved", "FLOPs", "time"]
    notes = ["Each ratio is the baseline's cost divided by the variant's, at the highest final loss of their runs."]
    notes += [METHODS[method] for method in dict.fromkeys(result["method"] for *_, result in compared)]
    notes += [SHARED_HARDWARE]
    notes += [f"{name}: {warning}" for name, _, result in compared for warning in result["warnings"]]
    return Table(header + (["paper's tokens"] if any(papers) else []), rows, notes)


def ladder_table(study: Study, pairs: Sequence[tuple[str, str]]) -> Table:
    """`pairs` has each variant with its baseline."""
    rows, problems = [], []
    for variant, baseline in pairs:
        loss, cells = None, []
        problems += [f"{variant}: {note}" for note in scale_notes(study.curves_of(baseline) + study.curves_of(variant))]
        for cost in ladder.COSTS:
            first, second = (ladder.outcomes(study.curves_of(side), cost) for side in (baseline, variant))
            try:
                loss = loss or ladder.shared_loss(first, second)
                ratio, low, high = ladder.multiplier(first, second, loss)
                cells += [_figure(ratio, "×"), _interval(low, high)]
            except UserError as error:
                cells += [NONE, NONE]
                problems.append(f"{variant}, {cost}: {error}")
        rows.append([variant, baseline, NONE if loss is None else f"{loss:.3f}", *cells])
    header = [title for cost in ("compute multiplier", "tokens", "time") for title in (cost, "95% interval")]
    method = (
        "Each ratio is the baseline's cost divided by the variant's, at the lowest loss that both reach. It is read "
        "from a power law fitted to each variant's finished runs."
    )
    return Table(["variant", "baseline", "at loss", *header], rows, [method, SHARED_HARDWARE, *problems])


def _unlike_scoring(results: Sequence[dict[str, Any]]) -> list[str]:
    settings = [
        {key: value for key, value in result.get("settings", {}).items() if key not in ("tasks", "lengths")}
        | {key: value for key, value in result.get("made_from", {}).items() if key == "text"}
        for result in results
    ]
    keys = dict.fromkeys(line.partition(":")[0] for other in settings[1:] for line in differences(settings[0], other))
    return [f"These scores do not compare exactly, because they differ in: {', '.join(keys)}."] if keys else []


def score_columns(results: Sequence[dict[str, Any]]) -> list[tuple[str, ...]]:
    """A task and its metric for each score that any of lm-eval's results has."""
    others = {(task, *metric) for found in results for task in found for metric in metrics_of(found, task)}
    wanted: list[tuple[str, ...]] = [*PERPLEXITIES.items(), *AVERAGED.items()]
    wanted += sorted(column for column in others if column[0] not in PAPER_SUITE)
    return [column for column in wanted if any(score(found, *column) for found in results)]


def tasks_table(groups: Sequence[Group]) -> Table | None:
    scored = [group for group in groups if group.evals]
    results = [result["results"] for group in scored for result in group.evals]
    columns = score_columns(results)
    if not columns:
        return None

    def cell(scores: list[Score | None]) -> str:
        return _over_seeds([found.value for found in scores if found], 2)

    has_average, rows = any(map(average, results)), []
    for group in scored:
        of_group = [result["results"] for result in group.evals]
        cells = [cell([score(found, *column) for found in of_group]) for column in columns]
        rows.append([group.name, *cells, *([cell(list(map(average, of_group)))] if has_average else [])])
        if preset := paper.matching_preset(group.config):
            reported = paper.REPORTED[preset]
            known: dict[tuple[str, ...], float | None] = dict(
                zip(PERPLEXITIES.items(), (reported.wikitext, reported.lambada), strict=True)
            )
            cells = [_figure(known.get(column)) for column in columns]
            rows.append([f"the paper's {preset}", *cells, *([_figure(reported.average)] if has_average else [])])
    partial = dict.fromkeys(why for group in scored for result in group.evals for why in result["partial"])
    notes = [f"Accuracies are percentages. {SPREAD}", *(f"Partial: {why}" for why in partial)]
    notes += _unlike_scoring([result for group in scored for result in group.evals])
    return Table(
        [
            "variant",
            *(f"{task} {metric_label(*metric)}" for task, *metric in columns),
            *(["average"] if has_average else []),
        ],
        rows,
        notes,
    )


def needles_table(groups: Sequence[Group]) -> Table | None:
    scored = [group for group in groups if group.niahs]
    if not scored:
        return None
    tasks = list(scored[0].niahs[0]["tasks"])
    rows = []
    for group in scored:
        for length in sorted({length for result in group.niahs for length in result["settings"]["lengths"]}):
            cells = [[c for r in group.niahs for c in r["tasks"][task] if c["length"] == length] for task in tasks]
            scores = [_over_seeds([100 * cell["score"] for cell in found], 1) for found in cells]
            rows.append([group.name, length_label(cells[0][0]), *scores])
    notes = [
        f"Each cell is the percentage of needles found. Lengths marked * are beyond the training context. {SPREAD}"
    ]
    notes += dict.fromkeys(note for group in scored for result in group.niahs for note in niah_caveats(result))
    notes += _unlike_scoring([result for group in scored for result in group.niahs])
    if any(paper.matching_preset(group.config) for group in scored):
        for name, by_length in paper.NIAH.items():
            rows += [[f"the paper's {name}", str(n), *(f"{x:.1f}" for x in found)] for n, found in by_length.items()]
        notes.append("The paper does not say which of its pairs of models ran these tasks.")
    return Table(["variant", "length", *tasks], rows, notes)
