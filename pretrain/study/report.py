"""One self-contained page of a study's results, with each figure and table also as files."""

import base64
import html
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pretrain
from pretrain.common.errors import UserError
from pretrain.common.files import text_bytes
from pretrain.common.ownership import Outputs, all_exist
from pretrain.common.provenance import RECORD
from pretrain.compare.efficiency import Comparison, compare
from pretrain.report.figures import Plot, efficiency_plot, loss_plot, niah_plot
from pretrain.report.html_page import heading, html_page, note
from pretrain.report.table import Table, csv_text
from pretrain.study import tables
from pretrain.study.gather import Group, Study, gather, origin_of_report
from pretrain.study.grid import keys_of
from pretrain.study.plots import ladder_plot, scores_plot, tuning_plot
from pretrain.study.spec import folder_name
from pretrain.study.tuning import Search, unequal_tuning

log = logging.getLogger(__name__)


class Page:
    def __init__(self) -> None:
        self.parts, self.files = list[str](), dict[str, bytes]()

    def heading(self, text: str) -> None:
        self.parts.append(heading(text))

    def note(self, text: str) -> None:
        self.parts.append(note(text))

    def warning(self, text: str) -> None:
        self.parts.append(f'<p class="warning">Warning: {html.escape(text)}</p>')

    def table(self, stem: str, table: Table) -> None:
        self.files[f"tables/{stem}.tex"] = text_bytes(table.as_latex())
        self.files[f"tables/{stem}.csv"] = text_bytes(csv_text([table.header, *table.rows]))
        self.parts.append(table.as_html())

    def figure(self, stem: str, title: str, plot: Plot, shown: bool = True) -> None:
        self.files |= plot.files(f"figures/{stem}")
        image = base64.b64encode(self.files[f"figures/{stem}.png"]).decode()
        title = html.escape(title)
        self.parts.append(
            f"<details{' open' if shown else ''}><summary>{title}</summary>"
            f'<img alt="{title}" src="data:image/png;base64,{image}"></details>'
        )


def write_report(folders: Sequence[Path], out: Path, baseline: str | None = None) -> Path:
    study, outputs = gather(folders, baseline), Outputs(out, "report", ["report.html"], RECORD)
    origin = origin_of_report([run.absolute() for run in study.runs])
    groups, page = study.groups, Page()
    _add_warnings(page, study)
    _add_runs(page, study)
    _add_tuning(page, study)
    _add_ladders(page, study)
    _add_efficiency(page, study)
    if tasks := tables.tasks_table(groups):
        page.heading("Tasks")
        page.table("tasks", tasks)
    _add_scores_along_runs(page, [group for group in groups if group.earlier_evals])
    if needles := tables.needles_table(groups):
        page.heading("Needle in a haystack")
        page.table("niah", needles)
        for group in groups:
            for number, result in enumerate(group.niahs, start=1):
                title = f"{group.name}, run {number} of {len(group.niahs)}"
                stem = _stem(group.name, [other.name for other in groups])
                page.figure(f"niah-{stem}-{number}", title, niah_plot(result), shown=number == 1)
    introduction = (
        "Every figure was measured in these runs, unless it is labelled as the paper's (arXiv 2609.28399). Written by "
        f"pretrain {pretrain.__version__}."
    )
    title = ", ".join(folder.resolve().name for folder in folders)
    files = page.files | {"report.html": text_bytes(html_page(title, introduction, page.parts))}
    outputs.publish(files, origin, all_exist)
    return out / "report.html"


def _add_runs(page: Page, study: Study) -> None:
    parts = study.by_tokenizer()
    for number, groups in enumerate(parts, start=1):
        suffix = f"-{number}" if number > 1 else ""
        page.heading("Runs" + (f" with tokenizer {number} of {len(parts)}" if len(parts) > 1 else ""))
        page.table(f"runs{suffix}", tables.runs_table(study, groups))
        if sources := tables.sources_table(groups):
            page.table(f"sources{suffix}", sources)
        page.figure(f"loss{suffix}", "Loss curves", loss_plot({group.name: group.curves for group in groups}))
    for text in study.notes:
        page.note(text)


def _add_warnings(page: Page, study: Study) -> None:
    warnings = [*study.warnings]
    if len(study.by_tokenizer()) > 1:
        warnings.append("The runs have different tokenizers, so they are kept apart. Compare their bits per byte.")
    warnings += [f"{name}: {warning}" for name, search in study.searches.items() for warning in search.warnings()]
    for group in study.groups:
        if baseline := study.baseline_of(group):
            found = unequal_tuning(baseline.variant, baseline.points_tried, group.points_tried)
            warnings += [f"{group.variant}: {warning}" for warning in found]
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
        page.warning(warning)


def _add_tuning(page: Page, study: Study) -> None:
    if not study.searches:
        return
    page.heading("Tuning")
    page.table("tuning", tables.tuning_table(study.searches))
    by_axes: dict[tuple[str, ...], dict[str, Search]] = defaultdict(dict)
    for name, search in study.searches.items():
        by_axes[tuple(keys_of(axis)[0] for axis in search.numeric_axes)][name] = search
    for number, (axes, searches) in enumerate(by_axes.items(), start=1):
        if axes:
            page.figure(f"tuning-{number}", f"Loss against {' and '.join(axes)}", tuning_plot(searches))


def _add_ladders(page: Page, study: Study) -> None:
    rungs = Counter(group.variant for group in study.groups)
    pairs = {
        group.variant: group.baseline
        for group in study.groups
        if group.baseline and study.baseline_of(group) and min(rungs[group.variant], rungs[group.baseline]) > 1
    }
    if not pairs:
        return
    page.heading("Ladder")
    page.table("ladder", tables.ladder_table(study, list(pairs.items())))
    for number, baseline in enumerate(dict.fromkeys(pairs.values()), start=1):
        names = [baseline, *(variant for variant in pairs if pairs[variant] == baseline)]
        plot = ladder_plot({name: study.curves_of(name) for name in names})
        page.figure(f"ladder-{number}", f"Loss against cost, beside {baseline}", plot)


def _add_efficiency(page: Page, study: Study) -> None:
    """Each size of a variant is compared once, over all the budgets that it shares with its baseline."""
    by_size: dict[str, list[tuple[Group, Group]]] = defaultdict(list)
    for group in study.groups:
        if baseline := study.baseline_of(group):
            by_size[", ".join(filter(None, [group.variant, group.size]))].append((baseline, group))
    compared, notes = dict[str, Comparison](), []
    for name, pairs in by_size.items():
        first, second = ([curve for group in side for curve in group.curves] for side in zip(*pairs, strict=True))
        try:
            compared[name] = compare(first, second)
        except UserError as error:
            notes.append(f"{name}: {error}")
    if compared or notes:
        page.heading("Token efficiency")
    if compared:
        rows = [(name, by_size[name][-1][1], comparison.result) for name, comparison in compared.items()]
        page.table("efficiency", tables.efficiency_table(rows))
    for text in notes:
        page.note(text)
    for index, (name, comparison) in enumerate(compared.items()):
        baseline = by_size[name][0][0]
        plot = efficiency_plot(comparison.result, {baseline.variant: comparison.baseline, name: comparison.candidate})
        title, shown = f"{name} against {baseline.variant}", index == 0 or len(compared) <= 5
        page.figure(f"efficiency-{_stem(name, list(compared))}", title, plot, shown)


def _add_scores_along_runs(page: Page, groups: Sequence[Group]) -> None:
    columns = tables.score_columns([result["results"] for group in groups for result in group.earlier_evals])
    if columns:
        page.heading("Tasks against tokens")
        page.note("Every point but a run's last is from before its learning rate had fully decayed.")
    names = [" ".join(column) for column in columns]
    for name, column in zip(names, columns, strict=True):
        page.figure(f"scores-{_stem(name, names)}", name, scores_plot(groups, column), shown=name in names[:3])


def _stem(name: str, names: Sequence[str]) -> str:
    alike = [other for other in names if folder_name(other) == folder_name(name)]
    return folder_name(name)[:100] + (f"-{alike.index(name) + 1}" if len(alike) > 1 else "")
