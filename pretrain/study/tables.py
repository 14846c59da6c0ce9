"""The report's tables. A figure from the paper always stands in a column or row that says so."""

import statistics
from collections.abc import Sequence
from typing import Any

from pretrain.analysis import paper
from pretrain.analysis.counts import count_parameters
from pretrain.analysis.results import (
    AVERAGED,
    PAPER_SUITE,
    PERPLEXITIES,
    Score,
    average,
    metric_label,
    metrics_of,
    niah_caveats,
    score,
)
from pretrain.analysis.table import Table
from pretrain.study.gather import Group

NONE = "–"
SPREAD = "With several seeds, a cell is their mean ± their standard deviation."


def _over_seeds(values: Sequence[float], digits: int) -> str:
    if not values:
        return NONE
    spread = f" ± {statistics.stdev(values):,.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):,.{digits}f}{spread}"


def _figure(value: float | None, unit: str = "") -> str:
    return NONE if value is None else f"{value:.2f}{unit}"


def runs_table(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        count = count_parameters(group.config.model.architecture)
        sizes = [
            f"{n:,.0f}" for n in (len(group.curves), count.total, count.tables, min(c.tokens[-1] for c in group.curves))
        ]
        loss = _over_seeds([curve.loss[-1] for curve in group.curves], 3)
        rows.append([group.name + " (unfinished)" * (not group.finished), *sizes, loss])
    return Table(
        ["variant", "seeds", "parameters", "in tables", "tokens", f"final {groups[0].curves[0].metric} loss"],
        rows,
        [SPREAD],
    )


def efficiency_table(compared: Sequence[tuple[Group, dict[str, Any]]]) -> Table:
    papers = [paper.TOKEN_EFFICIENCY.get(paper.matching_preset(group.config) or "") for group, _ in compared]
    rows = [
        [
            group.name,
            group.baseline or "",
            f"{result['loss']:.3f}",
            _figure(result["ratio"], "×"),
            NONE if result["low"] is None else f"{result['low']:.2f} to {result['high']:.2f}",
            f"{result['tokens_saved']:.1%}".replace("-", "−"),
            *(_figure(result[key], "×") for key in ("flops_ratio", "seconds_ratio")),
            *([_figure(reported, "×")] if any(papers) else []),
        ]
        for (group, result), reported in zip(compared, papers, strict=True)
    ]
    header = ["variant", "baseline", "at loss", "tokens", "95% interval", "tokens saved", "FLOPs", "time"]
    notes = ["Each ratio is the baseline's cost divided by the variant's, at the highest final loss of their runs."]
    notes += ["Times are comparable only if each run had the same hardware to itself."]
    notes += [f"{group.name}: {warning}" for group, result in compared for warning in result["warnings"]]
    return Table(header + ["paper's tokens"] * any(papers), rows, notes)


def tasks_table(groups: Sequence[Group]) -> Table | None:
    scored = [group for group in groups if group.evals]
    results = [result["results"] for group in scored for result in group.evals]
    others = {(task, *metric) for found in results for task in found for metric in metrics_of(found, task)}
    wanted: list[tuple[str, ...]] = [*PERPLEXITIES.items(), *AVERAGED.items()]
    wanted += sorted(column for column in others if column[0] not in PAPER_SUITE)
    columns = [column for column in wanted if any(score(found, *column) for found in results)]
    if not columns:
        return None

    def cell(scores: list[Score | None]) -> str:
        return _over_seeds([found.value for found in scores if found], 2)

    has_average, rows = any(map(average, results)), []
    for group in scored:
        own = [result["results"] for result in group.evals]
        cells = [cell([score(found, *column) for found in own]) for column in columns]
        rows.append([group.name, *cells, *[cell(list(map(average, own)))] * has_average])
        if preset := paper.matching_preset(group.config):
            reported = paper.REPORTED[preset]
            known: dict[tuple[str, ...], float | None] = dict(
                zip(PERPLEXITIES.items(), (reported.wikitext, reported.lambada), strict=True)
            )
            cells = [_figure(known.get(column)) for column in columns]
            rows.append([f"the paper's {preset}", *cells, *[_figure(reported.average)] * has_average])
    partial = dict.fromkeys(why for group in scored for result in group.evals for why in result["partial"])
    notes = [f"Accuracies are percentages. {SPREAD}", *(f"Partial: {why}" for why in partial)]
    return Table(
        ["variant", *(f"{task} {metric_label(*metric)}" for task, *metric in columns), *["average"] * has_average],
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
            rows.append([group.name, f"{length}{'*' * cells[0][0]['beyond_context']}", *scores])
    notes = [
        f"Each cell is the percentage of needles found. Lengths marked * are beyond the training context. {SPREAD}"
    ]
    notes += dict.fromkeys(note for group in scored for result in group.niahs for note in niah_caveats(result))
    if any(paper.matching_preset(group.config) for group in scored):
        for name, by_length in paper.NIAH.items():
            rows += [[f"the paper's {name}", str(n), *(f"{x:.1f}" for x in found)] for n, found in by_length.items()]
        notes.append("The paper does not say which of its pairs of models ran these tasks.")
    return Table(["variant", "length", *tasks], rows, notes)
