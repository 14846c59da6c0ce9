"""Formats eval.json, niah.json, loss.json and efficiency.json as the paper's tables do."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.common.json_files import Stored, read_stored
from pretrain.report.table import Table

RESULT_FORMAT_VERSION = 1
# What each command that scores a model writes.
RESULT_FILES = {
    "eval": ["eval.json"],
    "niah": ["niah.json", "niah.png", "niah.pdf", "niah.csv"],
    "loss": ["loss.json"],
    "inspect": ["inspect.json", "inspect.html"],
}
# The metric of each task in the seven-task average. The paper does not name them; these fit its averages.
AVERAGED = {
    "lambada_openai": "acc",
    "piqa": "acc",
    "hellaswag": "acc_norm",
    "winogrande": "acc",
    "arc_easy": "acc",
    "arc_challenge": "acc_norm",
    "openbookqa": "acc",
}
PERPLEXITIES = {"wikitext": "word_perplexity", "lambada_openai": "perplexity"}
PAPER_SUITE = ["wikitext", *AVERAGED]
# The published sizes of the splits that are scored.
FULL_SIZES = dict(zip(PAPER_SUITE, (62, 5153, 1838, 10042, 1267, 2376, 1172, 500), strict=True))
PERCENTAGES = ("acc", "acc_norm", "exact_match")


class Score(NamedTuple):
    value: float
    error: float | None

    def __str__(self) -> str:
        return f"{self.value:,.2f}" + ("" if self.error is None else f" ± {self.error:,.2f}")


class _Result(Stored):
    training_state: dict[str, Any] | None
    made_from: dict[str, str | None] = {}
    settings: dict[str, Any] = {}
    partial: list[str]


class _EvalResult(_Result):
    results: dict[str, dict[str, Any]]


class _Depth(Stored):
    score: float | None
    samples: int


class _NiahCell(Stored):
    length: int
    score: float
    mean_tokens: float
    beyond_context: bool
    by_depth: list[_Depth]


class _NiahSettings(Stored):
    lengths: list[int]


class _NiahResult(_Result):
    settings: _NiahSettings  # type: ignore[assignment]
    depth_edges: list[float]
    tasks: dict[str, list[_NiahCell]]


def read_result(path: Path) -> dict[str, Any]:
    """Reads an eval.json or a niah.json."""
    return read_stored(path, RESULT_FORMAT_VERSION, _NiahResult if path.stem == "niah" else _EvalResult)


def data_sizes(data: Path | None, tasks: Sequence[str]) -> dict[str, int] | None:
    """A digest of the tasks' local files that does not depend on where they are. It tells a sample from the whole."""
    files = [file for task in tasks for file in sorted((data / task).glob("*.jsonl"))] if data else []
    return {f"{file.parent.name}/{file.name}": file.stat().st_size for file in files} or None


def metrics_of(results: dict[str, Any], task: str) -> list[tuple[str, str]]:
    """Each metric with its filter."""
    keys = (key.partition(",") for key in results[task] if "," in key and "_stderr" not in key)
    return [(metric, filter_name) for metric, _, filter_name in keys]


def metric_label(metric: str, filter_name: str = "none") -> str:
    return metric + (f" ({filter_name})" if filter_name != "none" else "")


def metric_key(label: str) -> str:
    """As lm-eval's results spell it."""
    metric, _, filter_name = label.removesuffix(")").partition(" (")
    return f"{metric},{filter_name or 'none'}"


def score(results: dict[str, Any], task: str, metric: str, filter_name: str = "none") -> Score | None:
    """Accuracies are in per cent."""
    value, error = (results.get(task, {}).get(f"{metric}{suffix},{filter_name}") for suffix in ("", "_stderr"))
    if not isinstance(value, int | float):
        return None
    scale = 100 if metric in PERCENTAGES else 1
    return Score(value * scale, error * scale if isinstance(error, int | float) else None)


def average(results: dict[str, Any]) -> Score | None:
    """None unless all seven tasks were scored."""
    scores = [found for task, metric in AVERAGED.items() if (found := score(results, task, metric))]
    if len(scores) < len(AVERAGED):
        return None
    errors = [found.error for found in scores if found.error is not None]
    error = math.hypot(*errors) / len(scores) if len(errors) == len(scores) else None
    return Score(sum(found.value for found in scores) / len(scores), error)


def eval_table(result: dict[str, Any]) -> Table:
    results, rows = result["results"], []
    for task in sorted(results, key=lambda name: PAPER_SUITE.index(name) if name in PAPER_SUITE else len(PAPER_SUITE)):
        for metric, filter_name in metrics_of(results, task):
            if found := score(results, task, metric, filter_name):
                label = metric_label(metric, filter_name) + (" *" if AVERAGED.get(task) == metric else "")
                rows.append([task, label, str(found), str(result["examples"].get(task, ""))])
    mean = average(results)
    rows += [["average", "of the seven *", str(mean), ""]] if mean else []
    notes = ["Accuracies are percentages, and ± is one standard error. Rows marked * count toward the paper's average."]
    return Table(
        ["task", "metric", "score", "examples"], rows, notes + [f"PARTIAL: {why}" for why in result["partial"]]
    )


def loss_table(result: dict[str, Any]) -> Table:
    parts = [*result["sources"].items(), *([("all", result)] if len(result["sources"]) > 1 else [])]
    rows = [
        [
            name,
            *(f"{part[key]:,}" for key in ("documents", "bytes", "tokens")),
            f"{part['loss']:.4f}",
            f"{part['bits_per_byte']:.4f}",
        ]
        for name, part in parts
    ]
    note = f"With a context of {result['settings']['context']:,} tokens. Only bits per byte compare across tokenizers."
    return Table(["source", "documents", "bytes", "tokens", "loss", "bits per byte"], rows, [note])


def niah_caveats(result: dict[str, Any]) -> list[str]:
    return [f"This differs from the paper's setting: {why}" for why in result["partial"]]


def length_label(cell: dict[str, Any]) -> str:
    return f"{cell['length']}*" if cell["beyond_context"] else str(cell["length"])


def niah_table(result: dict[str, Any]) -> Table:
    first = next(iter(result["tasks"].values()))
    header = ["task", *map(length_label, first)]
    rows = [
        [task, *(f"{100 * cell['score']:.1f} ({cell['mean_tokens']:.0f})" for cell in cells)]
        for task, cells in result["tasks"].items()
    ]
    notes = ["Each cell is the percentage of needles found, with the mean actual length of its prompts in tokens."]
    notes += (
        [f"Lengths marked * are beyond the training context of {result['context']}."]
        if any(c["beyond_context"] for c in first)
        else []
    )
    return Table(header, rows, notes + niah_caveats(result))


def ratio_text(result: dict[str, Any], key: str = "ratio") -> str | None:
    """None where a reading from within the runs is biased in a direction that is not known."""
    if result[key] is None or result.get("bound", "exact") is None:
        return None
    return {"lower": "at least ", "upper": "at most ", "exact": ""}[
        result.get("bound", "exact")
    ] + f"{result[key]:.2f}×"


def efficiency_text(result: dict[str, Any]) -> str:
    if result["method"] != "finished runs":
        return _unsettled_text(result)
    saved = result["tokens_saved"]
    interval = "" if result["low"] is None else f", 95% interval {result['low']:.2f} to {result['high']:.2f}"
    ratios = [point["ratio"] for point in result["curve"]]
    lines = [
        f"To reach {result['metric']} loss {result['loss']:.4f}, the baseline takes {result['baseline_tokens']:,.0f} "
        f"tokens and the candidate {result['candidate_tokens']:,.0f}.",
        f"  tokens  {result['ratio']:.2f}× ({abs(saved):.1%} {'saved' if saved >= 0 else 'more'}{interval})",
        *(
            f"  {label:<7} {result[key]:.2f}×"
            for key, label in (("flops_ratio", "FLOPs"), ("seconds_ratio", "time"))
            if result[key] is not None
        ),
        f"Over the range of loss that all runs cover, the token ratio is between {min(ratios):.2f} and "
        f"{max(ratios):.2f}.",
    ]
    return "\n".join([*lines, "Method: interpolated between finished runs of several budgets."])


def _unsettled_text(result: dict[str, Any]) -> str:
    lines = [
        f"The {side} ends at {result['metric']} loss {end['loss']:.4f}, after {end['tokens']:,.0f} tokens."
        for side, end in result["final"].items()
    ]
    bound = f"They show only that it is {text}." if (text := ratio_text(result)) else "They do not bound it either."
    return "\n".join(
        [
            *lines,
            "These runs do not give the token efficiency, because a run passes loss "
            f"{result['loss']:.4f} before its learning rate has decayed. {bound}",
            f"To measure it, train both sides again with --set train.tokens={result['settling_tokens']} --set "
            "run_dir=ANOTHER_DIR, and give all the runs.",
        ]
    )
