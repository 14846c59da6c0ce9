"""Finds the results that a report is made of."""

import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.analysis.curves import Curve, NoValidation, read_curve
from pretrain.analysis.results import read_result
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.study.sweep import INDEX, read_index

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """One variant's seeds."""

    name: str
    baseline: str | None
    curves: list[Curve]
    evals: list[dict[str, Any]]
    niahs: list[dict[str, Any]]

    @property
    def config(self) -> RunConfig:
        assert self.curves[0].config
        return self.curves[0].config

    @property
    def finished(self) -> bool:
        return all(curve.status.get("state") == "finished" for curve in self.curves)


def gather(folders: Sequence[Path], baseline: str | None) -> tuple[list[Group], list[str]]:
    """The groups, and notes on what was left out. A directory is a sweep's or one run."""
    variants: dict[str, tuple[str | None, list[Path]]] = {}
    for folder in folders:
        if (folder / INDEX).is_file():
            index = read_index(folder)
            names = {name: _free_name(name, folder, variants) for name in index}
            for name, entry in index.items():
                variants[names[name]] = names.get(entry["baseline"]), [folder / run for run in entry["runs"]]
        elif (folder / "metrics.jsonl").is_file():
            variants[_free_name(folder.resolve().name, folder, variants)] = next(iter(variants), None), [folder]
        else:
            raise UserError(f"{folder} is neither a sweep's directory nor a run.")
    if baseline and baseline not in variants:
        raise UserError(
            f"There is no variant {baseline} to use as the baseline. The variants are {', '.join(variants)}."
        )
    every_run = [run for _, runs in variants.values() for run in runs]
    curves, notes = _curves(every_run, "validation")
    if not curves:
        curves, notes = _curves(every_run, "training")
    if not curves:
        raise UserError(f"There is nothing to report yet. {notes[0]}")
    groups = [
        Group(
            name,
            baseline or own,
            [curves[run] for run in kept],
            _results(kept, curves, "eval"),
            _results(kept, curves, "niah"),
        )
        for name, (own, runs) in variants.items()
        if (kept := [run for run in runs if run in curves])
    ]
    return groups, notes


def _free_name(name: str, folder: Path, taken: Container[str]) -> str:
    return f"{name} ({folder})" if name in taken else name


def _curves(runs: list[Path], metric: str) -> tuple[dict[Path, Curve], list[str]]:
    curves, notes = {}, []
    for run in runs:
        if not all((run / name).is_file() for name in ("metrics.jsonl", "config.json")):
            notes.append(f"{run.name} is left out: it has not started.")
            continue
        try:
            curves[run] = read_curve(run, metric)
        except UserError as error:
            reason = "it has too few validation points." if isinstance(error, NoValidation) else error
            notes.append(f"{run.name} is left out: {reason}")
    return curves, notes


def _results(runs: list[Path], curves: dict[Path, Curve], kind: str) -> list[dict[str, Any]]:
    results = []
    for run in runs:
        if path := next((p for p in (run / kind / f"{kind}.json", run / f"{kind}.json") if p.is_file()), None):
            result = read_result(path)
            step, newest = (result["training_state"] or {}).get("step"), curves[run].status.get("checkpoint_step")
            result["partial"] += [f"it scored step {step}, and the run is at {newest}."] * (step != newest)
            results.append(result)
    return results
