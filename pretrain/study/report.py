"""One self-contained page of a study's results, with each figure and table also as files."""

import base64
import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pretrain
from pretrain.analysis.efficiency import compare
from pretrain.analysis.figures import Plot, efficiency_plot, loss_plot, niah_plot
from pretrain.analysis.table import Table, csv_text
from pretrain.errors import UserError
from pretrain.files import write_text
from pretrain.study import tables
from pretrain.study.gather import Group, gather
from pretrain.study.spec import folder_name

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c;
  background: #fff }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
img { max-width: 100% }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-top: 1rem }
th, td { padding: .2rem .7rem; text-align: right }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left }
thead { border-bottom: 2px solid #444 }
tbody tr:nth-child(even) { background: #f3f3f3 }
.note { color: #555; font-size: .88rem; margin: .3rem 0 }
summary { cursor: pointer; margin-top: .4rem }
"""


class Page:
    def __init__(self, folder: Path) -> None:
        self._folder, self.parts = folder, list[str]()
        for name in ("figures", "tables"):
            (folder / name).mkdir(parents=True, exist_ok=True)

    def heading(self, text: str) -> None:
        self.parts.append(f"<h2>{html.escape(text)}</h2>")

    def note(self, text: str) -> None:
        self.parts.append(f'<p class="note">{html.escape(text)}</p>')

    def table(self, stem: str, table: Table) -> None:
        write_text(self._folder / "tables" / f"{stem}.tex", table.as_latex())
        write_text(self._folder / "tables" / f"{stem}.csv", csv_text([table.header, *table.rows]))
        self.parts.append(table.as_html())

    def figure(self, stem: str, title: str, plot: Plot, shown: bool = True) -> None:
        plot.save(self._folder / "figures" / stem)
        image = base64.b64encode((self._folder / "figures" / f"{stem}.png").read_bytes()).decode()
        title = html.escape(title)
        self.parts.append(
            f"<details{' open' * shown}><summary>{title}</summary>"
            f'<img alt="{title}" src="data:image/png;base64,{image}"></details>'
        )


def write_report(folders: Sequence[Path], out: Path, baseline: str | None = None) -> Path:
    groups, left_out = gather(folders, baseline)
    page = Page(out)
    page.heading("Runs")
    page.table("runs", tables.runs_table(groups))
    for note in left_out:
        page.note(note)
    page.figure("loss", "Loss curves", loss_plot({group.name: group.curves for group in groups}))
    _add_efficiency(page, groups)
    if tasks := tables.tasks_table(groups):
        page.heading("Tasks")
        page.table("tasks", tasks)
    if needles := tables.needles_table(groups):
        page.heading("Needle in a haystack")
        page.table("niah", needles)
        for group in groups:
            for number, result in enumerate(group.niahs, start=1):
                title = f"{group.name}, run {number} of {len(group.niahs)}"
                page.figure(f"niah-{_stem(group, groups)}-{number}", title, niah_plot(result), shown=number == 1)
    title = html.escape(", ".join(folder.resolve().name for folder in folders))
    write_text(
        out / "report.html",
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{STYLE}</style></head><body>'
        f"<h1>{title}</h1><p>Every figure was measured in these runs, unless it is labelled as the paper's (arXiv "
        f"2609.28399). Written by pretrain {pretrain.__version__}.</p>\n" + "\n".join(page.parts) + "</body></html>\n",
    )
    return out / "report.html"


def _add_efficiency(page: Page, groups: Sequence[Group]) -> None:
    by_name, compared, notes = {group.name: group for group in groups}, list[tuple[Group, dict[str, Any]]](), []
    for group in groups:
        if group.baseline in by_name and group.baseline != group.name:
            try:
                compared.append((group, compare(by_name[group.baseline or ""].curves, group.curves)))
            except UserError as error:
                notes.append(f"{group.name}: {error}")
    if compared or notes:
        page.heading("Token efficiency")
    if compared:
        page.table("efficiency", tables.efficiency_table(compared))
    for note in notes:
        page.note(note)
    for index, (group, result) in enumerate(compared):
        sides = {side.name: side.curves for side in (by_name[group.baseline or ""], group)}
        title, shown = f"{group.name} against {group.baseline}", index == 0 or len(compared) <= 5
        page.figure(f"efficiency-{_stem(group, groups)}", title, efficiency_plot(result, dict(sides)), shown)


def _stem(group: Group, groups: Sequence[Group]) -> str:
    alike = [other.name for other in groups if folder_name(other.name) == folder_name(group.name)]
    return folder_name(group.name)[:100] + (f"-{alike.index(group.name) + 1}" if len(alike) > 1 else "")
