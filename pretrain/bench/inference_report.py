"""`bench inference`'s tables and plot."""

from typing import Any

from pretrain.report.figures import Plot, panels
from pretrain.report.table import Table

# More lines would hide each other. The plot's CSV file has them all.
PLOTTED = {"Llama": "o", "Standard": "s", "MA": "^", "MA-Offload": "v", "MA-Recall": "D", "MA-Recall 4-bit": "x"}
SIZES = {
    "device_weight_bytes": "device MiB",
    "host_weight_bytes": "host MiB",
    "cache_bytes": "cache MiB",
    "peak_decode_bytes": "decode peak MiB",
}


def inference_table(point: dict[str, Any]) -> Table:
    lines, rows = point["lines"], []
    for name, line in lines.items():
        against, cells = lines[line["against"]], []
        for phase in ("prefill", "decode"):
            found = line[phase]
            ratio = found and found["median"] / against[phase]["median"]
            cells += (
                [f"{1e3 * found['median']:,.1f}", f"{found['spread']:.0%}", f"{ratio:.2f}×"] if found else ["–"] * 3
            )
        rows.append([name, line["against"], *cells, *(f"{line[key] / 2**20:,.1f}" for key in SIZES)])
    timings = [title for phase in ("prefill", "decode") for title in (f"{phase} ms", "spread", "ratio")]
    header = [f"batch {point['batch']}, context {point['context']}", "ratios to", *timings, *SIZES.values()]
    return Table(header, rows, ["A static cache is written in place. The default one copies itself to grow."])


def inference_plot(result: dict[str, Any]) -> Plot:
    points = result["points"]
    batches = sorted({point["batch"] for point in points})
    measures = {
        "prefill, ms": lambda line: line["prefill"] and 1e3 * line["prefill"]["median"],
        "decode, ms per token": lambda line: 1e3 * line["decode"]["median"],
        "decode peak, MiB": lambda line: line["peak_decode_bytes"] / 2**20,
    }
    measures = {label: read for label, read in measures.items() if any(map(read, points[0]["lines"].values()))}
    figure, all_axes = panels(len(measures), len(batches), size=(3.6, 3.0))
    rows: list[Any] = [("batch", "measure", "line", "context", "value")]
    for axes, (batch, label) in zip(all_axes, [(batch, label) for batch in batches for label in measures], strict=True):
        of_batch = sorted((point for point in points if point["batch"] == batch), key=lambda point: point["context"])
        contexts = [point["context"] for point in of_batch]
        for name in of_batch[0]["lines"]:
            values = [measures[label](point["lines"][name]) for point in of_batch]
            if (name in PLOTTED or len(of_batch[0]["lines"]) <= len(PLOTTED)) and None not in values:
                axes.plot(contexts, values, marker=PLOTTED.get(name, "."), markersize=4, linewidth=1, label=name)
            rows += [(batch, label, name, *pair) for pair in zip(contexts, values, strict=True)]
        axes.set(xlabel="context", ylabel=label, title=f"batch {batch}", xticks=contexts)
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return Plot(figure, rows)
