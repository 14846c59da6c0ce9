"""Plots. Each is saved as PNG and PDF, with its numbers as CSV."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from pretrain.common.files import text_bytes
from pretrain.compare.comparable import scale_notes
from pretrain.compare.curves import Curve
from pretrain.report.results import length_label, niah_caveats, ratio_text
from pretrain.report.table import csv_text

# A run's name must not be read as a formula, and TrueType keeps a PDF's text searchable.
matplotlib.rcParams.update({"text.parse_math": False, "pdf.fonttype": 42, "axes.spines.top": False, "font.size": 9.5})
matplotlib.rcParams["axes.spines.right"] = False
# matplotlib takes each character of a name from the first of these that has it.
_SCRIPTS = ("Noto Sans CJK", "Source Han Sans", "WenQuanYi", "Droid Sans Fallback")
_INSTALLED = sorted(name for name in font_manager.get_font_names() if name.startswith(_SCRIPTS))
matplotlib.rcParams["font.family"] = ["DejaVu Sans", *_INSTALLED]


class Plot(NamedTuple):
    figure: Figure
    data: list[Sequence[object]]

    def files(self, stem: str) -> dict[str, bytes]:
        files = {f"{stem}.csv": text_bytes(csv_text(self.data))}
        for kind in ("png", "pdf"):
            image = io.BytesIO()
            self.figure.savefig(image, format=kind, dpi=130)
            files[f"{stem}.{kind}"] = image.getvalue()
        return files


def plot_names(stem: str) -> list[str]:
    return [f"{stem}.{kind}" for kind in ("png", "pdf", "csv")]


def panels(columns: int, rows: int = 1, size: tuple[float, float] = (5.0, 3.8)) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def use_log_x(axes: Axes) -> None:
    """A ladder may span less than a decade, where the default labels collide or are missing."""
    axes.set_xscale("log")
    axes.set_xticks([float(f"{tick:.2g}") for tick in np.geomspace(*axes.get_xlim(), 9)[1::2]])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())


def _draw_losses(axes: Axes, groups: dict[str, Sequence[Curve]]) -> list[Any]:
    lines = []
    for index, curves in enumerate(groups.values()):
        style: dict[str, Any] = {
            "color": f"C{index % 10}",
            "linestyle": ("-", "--", ":")[index // 10 % 3],
            "linewidth": 1.2,
            "marker": "." if len(curves[0].loss) < 10 else None,
        }
        lines.append([axes.plot(curve.tokens, curve.loss, **style)[0] for curve in curves][-1])
    # The first steps' fall would flatten all that follows.
    everyone = [curve for curves in groups.values() for curve in curves]
    low, high = min(c.loss.min() for c in everyone), max(c.loss[len(c.loss) // 10 :].max() for c in everyone)
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    axes.set(xlabel="tokens", ylabel=f"{everyone[0].metric} loss")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    if notes := scale_notes(everyone):
        axes.set_xlabel("\n".join(["tokens", *textwrap.wrap(" ".join(notes), 70)]))
    return lines


def loss_plot(groups: dict[str, Sequence[Curve]]) -> Plot:
    figure, (axes,) = panels(1, size=(9, 4.8))
    figure.legend(_draw_losses(axes, groups), list(groups), loc="outside right upper", frameon=False)
    rows = [
        (name, curve.name, int(tokens), loss)
        for name, curves in groups.items()
        for curve in curves
        for tokens, loss in zip(curve.tokens.tolist(), curve.loss.tolist(), strict=True)
    ]
    return Plot(figure, [("variant", "run", "tokens", "loss"), *rows])


def efficiency_plot(result: dict[str, Any], sides: dict[str, Sequence[Curve]]) -> Plot:
    figure, (losses, ratios) = panels(2)
    losses.legend(_draw_losses(losses, sides), list(sides), frameon=False)
    if result["method"] == "finished runs":  # they are joined by lines that are straight on this scale
        use_log_x(losses)
    reached = [result[f"{side}_tokens"] for side in ("baseline", "candidate")]
    losses.plot(reached, [result["loss"]] * 2, "k|-", linewidth=1)
    losses.set_title(f"At loss {result['loss']:.3f}: {ratio_text(result) or 'no ratio'}, from {result['method']}")
    curve = result["curve"]
    levels = [point["loss"] for point in curve]
    for key, label, style in (("ratio", "tokens", "-"), ("flops_ratio", "FLOPs", "--"), ("seconds_ratio", "time", ":")):
        if curve[-1][key] is not None:
            ratios.plot(levels, [point[key] for point in curve], style, color="k", label=label)
    if curve[0]["low"] is not None:
        low, high = ([point[key] for point in curve] for key in ("low", "high"))
        ratios.fill_between(levels, low, high, color="C2", alpha=0.25, linewidth=0, label="95% interval, tokens")
    ratios.axhline(1, color="grey", linewidth=0.8)
    is_exact = result["method"] == "finished runs"
    title = "Above 1, the candidate needs less" if is_exact else "Biased: read before the rates had decayed"
    ratios.set(xlabel="loss reached", ylabel="baseline ÷ candidate", title=title)
    ratios.invert_xaxis()
    ratios.legend(frameon=False)
    return Plot(figure, [list(curve[0]), *(list(point.values()) for point in curve)])


def niah_plot(result: dict[str, Any], title: str = "") -> Plot:
    tasks, lengths, edges = result["tasks"], result["settings"]["lengths"], result["depth_edges"]
    figure, all_axes = panels(len(tasks), size=(3.4, 3.3))
    depths = [f"{edges[i]:.0%}–{edges[i + 1]:.0%}" for i in range(len(edges) - 1)]
    rows: list[Sequence[object]] = [("task", "length", "depth", "score", "samples")]
    for axes, (task, cells) in zip(all_axes, tasks.items(), strict=True):
        grid = np.array([[np.nan if b["score"] is None else 100 * b["score"] for b in c["by_depth"]] for c in cells]).T
        image = axes.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")
        for (row, column), score in np.ndenumerate(grid):
            label = "untested" if np.isnan(score) else f"{score:.0f}"
            axes.text(column, row, label, ha="center", va="center", color="white" if score < 55 else "black")
            rows.append((task, lengths[column], depths[row], *cells[column]["by_depth"][row].values()))
        marks = [f"{length_label(cell)}\n({cell['mean_tokens']:.0f})" for cell in cells]
        axes.set_xticks(range(len(cells)), marks)
        axes.set_yticks(range(len(depths)), depths if axes is all_axes[0] else [""] * len(depths))
        axes.set_title(task)
    all_axes[0].set_ylabel("needle depth")
    caption = "length (mean actual prompt tokens); * is beyond the training context"
    figure.supxlabel("\n".join([caption, *niah_caveats(result)]), fontsize=9.5, wrap=True)
    figure.colorbar(image, ax=all_axes, label="found, %")
    if title:
        figure.suptitle(title)
    return Plot(figure, rows)
