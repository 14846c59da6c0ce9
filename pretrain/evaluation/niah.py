"""Runs RULER's niah_single_1, 2 and 3 through lm-eval, and scores them by length and needle depth."""

import logging
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from pretrain.evaluation.evaluated_model import load_for_evaluation, outputs_for, result_about, write_result
from pretrain.evaluation.harness_model import HarnessModel, simple_evaluate
from pretrain.evaluation.needles import GENERATED_TOKENS, TASKS, Needles, haystack_words, prompts
from pretrain.evaluation.splitter import find_splitter
from pretrain.evaluation.text_digests import haystack_digest
from pretrain.report.figures import niah_plot

log = logging.getLogger(__name__)

DEPTH_BINS = 5
PAPER_SAMPLES = 500
# A prompt that, with its answer, fills less of its length than this is reported as short.
SHORT = 0.9


def run_niah(
    name: str,
    out: Path,
    needles: Needles,
    *,
    haystack: Path | None = None,
    data: Path | None = None,
    batch_size: int = 1,
    dtype: str | None = None,
) -> dict[str, Any]:
    outputs = outputs_for(out, "niah")
    find_splitter(data, haystack)
    words, text = haystack_words(haystack, data), haystack_digest(haystack, data)
    loaded = load_for_evaluation(name, out, dtype)
    loaded.require_positions(max(needles.lengths))
    docs = {
        task: [doc for length in needles.lengths for doc in prompts(task, length, needles, words, loaded.tokenizer)]
        for task in TASKS
    }
    # RULER leaves the answer's opening words out of its count, so lm-eval would cut the longest prompts.
    room = max(doc["tokens"] for task_docs in docs.values() for doc in task_docs) + GENERATED_TOKENS
    loaded.require_positions(room)
    scores = _scores(HarnessModel(loaded, batch_size, room), docs)
    cells = {
        task: [_cell(task, length, docs[task], scores[task], loaded.context) for length in needles.lengths]
        for task in TASKS
    }
    # RULER leaves out a prompt that does not fit, so a cell can have fewer than were asked for.
    fewest = min(cell["samples"] for row in cells.values() for cell in row)
    partial = [
        f"there are {'as few as ' if fewest < needles.samples else ''}{fewest} samples per task and length, not "
        f"{PAPER_SAMPLES}."
    ]
    partial *= fewest < PAPER_SAMPLES
    partial += ["prompts are filled to their exact length."] if needles.fill == "exact" else []
    partial += ["the haystack is not RULER's essays."] if haystack is not None else []
    content = {
        "settings": needles._asdict() | {"haystack": haystack and haystack.name},
        "context": loaded.context,
        "depth_edges": [edge / DEPTH_BINS for edge in range(DEPTH_BINS + 1)],
        "tasks": cells,
        "partial": partial,
    }
    result = result_about(name, loaded, content, text)
    write_result(outputs, result, niah_plot(result).files("niah"))
    return result


def _scores(model: Any, docs: dict[str, list[dict[str, Any]]]) -> dict[str, list[float]]:
    """The stock tasks with our prompts, and one score a prompt where they have one for each of six fixed lengths."""
    from lm_eval.tasks.ruler import common_utils

    folder, manager = Path(common_utils.__file__).parent, TaskManager(include_defaults=False)

    def with_prompts(task: str) -> dict[str, Any]:
        splits = {"test": datasets.Dataset.from_list(docs[task])}
        return dict(load_yaml(folder / f"{task}.yaml")) | {
            "custom_dataset": lambda **_: splits,
            "process_results": lambda doc, texts: {
                "found": common_utils.process_results(doc, texts)[str(doc["max_length"])]
            },
            "metric_list": [{"metric": "found", "aggregation": "mean", "higher_is_better": True}],
        }

    with redirect_stdout(sys.stderr):
        found = simple_evaluate(model, tasks=list(map(with_prompts, docs)), task_manager=manager, bootstrap_iters=0)
    return {task: [s["found"] for s in sorted(found["samples"][task], key=lambda s: s["doc_id"])] for task in docs}


def _cell(
    task: str, length: int, docs: list[dict[str, Any]], scores: list[float], context: int | None
) -> dict[str, Any]:
    at_length = [(doc, score) for doc, score in zip(docs, scores, strict=True) if doc["max_length"] == length]
    tokens = [doc["tokens"] for doc, _ in at_length]
    bins = [
        [s for d, s in at_length if min(int(d["depth"] * DEPTH_BINS), DEPTH_BINS - 1) == n] for n in range(DEPTH_BINS)
    ]
    short = statistics.fmean(tokens) + GENERATED_TOKENS < SHORT * length
    if short:
        log.warning(
            "%s at length %d has prompts of only %.0f tokens. Use --fill exact to fill the whole length.",
            task,
            length,
            statistics.fmean(tokens),
        )
    return {
        "length": length,
        "score": statistics.fmean(score for _, score in at_length),
        "samples": len(at_length),
        "mean_tokens": statistics.fmean(tokens),
        "prompt_tokens": tokens,
        "short": short,
        "beyond_context": bool(context and length > context),
        "by_depth": [{"score": statistics.fmean(found) if found else None, "samples": len(found)} for found in bins],
    }
