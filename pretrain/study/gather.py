"""Finds the results that a report is made of."""

import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.analysis.curves import Curve, NoValidation, has_test_loss, read_curve
from pretrain.analysis.results import read_result
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.runs.status import read_status
from pretrain.study.index import INDEX, read_index
from pretrain.study.tuning import Score, Search, validation_loss

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """The seeds of one variant at one size and budget."""

    name: str
    variant: str
    size: str | None
    # The name of a variant.
    baseline: str | None
    # The number of points that its rates were chosen from.
    points_tried: int
    curves: list[Curve]
    evals: list[dict[str, Any]]
    niahs: list[dict[str, Any]]

    @property
    def config(self) -> RunConfig:
        assert self.curves[0].config
        return self.curves[0].config

    @property
    def finished(self) -> bool:
        return all(curve.finished for curve in self.curves)


@dataclass(frozen=True)
class Study:
    groups: list[Group]
    searches: dict[str, Search]
    # What was left out, and why.
    notes: list[str]

    def baseline_of(self, group: Group) -> Group | None:
        """The baseline's group at the same rung."""
        alike = [other for other in self.groups if other.variant == group.baseline != group.variant]
        same_rung = (group.size, group.size and group.config.train.tokens)
        return next((g for g in alike if (g.size, g.size and g.config.train.tokens) == same_rung), None)

    def curves_of(self, variant: str) -> list[Curve]:
        return [curve for group in self.groups if group.variant == variant for curve in group.curves]


class _Entry(NamedTuple):
    variant: str
    baseline: str | None
    runs: list[Path]
    size: str | None = None
    points_tried: int = 1


def gather(folders: Sequence[Path], baseline: str | None) -> Study:
    """A directory is a sweep's or one run."""
    entries: dict[str, _Entry] = {}
    searches: dict[str, Search] = {}
    for folder in folders:
        if (folder / INDEX).is_file():
            _add_sweep(folder, entries, searches)
        elif (folder / "metrics.jsonl").is_file():
            variants = [entry.variant for entry in entries.values()]
            name = _free_name(folder.resolve().name, folder, variants)
            entries[name] = _Entry(name, next(iter(variants), None), [folder])
        else:
            raise UserError(f"{folder} is neither a sweep's directory nor a run.")
    variants = list(dict.fromkeys(entry.variant for entry in entries.values()))
    if baseline and baseline not in variants:
        raise UserError(
            f"There is no variant {baseline} to use as the baseline. The variants are {', '.join(variants)}."
        )
    curves, notes = _best_curves([run for entry in entries.values() for run in entry.runs])
    notes += [f"{name} is left out: its grid has no winner." for name, entry in entries.items() if not entry.runs]
    if not curves:
        raise UserError(f"There is nothing to report yet. {notes[0]}")
    groups = [
        Group(
            *(name, entry.variant, entry.size, baseline or entry.baseline, entry.points_tried),
            curves=[curves[run] for run in kept],
            evals=_results(kept, curves, "eval"),
            niahs=_results(kept, curves, "niah"),
        )
        for name, entry in entries.items()
        if (kept := [run for run in entry.runs if run in curves])
    ]
    if searches and groups[0].curves[0].metric != "test":
        notes.append("Not every run has a test loss, so these losses flatter the variants that were tuned on them.")
    return Study(groups, searches, notes)


def _add_sweep(folder: Path, entries: dict[str, _Entry], searches: dict[str, Search]) -> None:
    index, taken = read_index(folder), {entry.variant for entry in entries.values()}
    variants = {entry["variant"]: _free_name(entry["variant"], folder, taken) for entry in index.values()}
    for own_name, entry in index.items():
        name, runs = _free_name(own_name, folder, entries), [folder / run for run in entry["runs"]]
        points = len(index[entry["tuned_on"]]["trials"]) if entry["tuned_on"] else 1
        entries[name] = _Entry(variants[entry["variant"]], variants.get(entry["baseline"]), runs, entry["size"], points)
        if entry["trials"]:
            searches[name] = Search([Score(t["point"], validation_loss(folder / t["run"])) for t in entry["trials"]])


def _best_curves(runs: list[Path]) -> tuple[dict[Path, Curve], list[str]]:
    """Of the test loss if every run measures one, or else of the first other kind that any run has."""
    started = [run for run in runs if (run / "config.json").is_file()]
    metrics = ["test"] * all(map(has_test_loss, started)) + ["validation", "training"]
    for metric in metrics:
        curves, notes = _curves(runs, metric)
        if curves:
            break
    return curves, notes


def _free_name(name: str, folder: Path, taken: Container[str]) -> str:
    return f"{name} ({folder})" if name in taken else name


def _curves(runs: list[Path], metric: str) -> tuple[dict[Path, Curve], list[str]]:
    curves, notes = {}, []
    for run in runs:
        if not all((run / name).is_file() for name in ("metrics.jsonl", "config.json")):
            notes.append(f"{run.name} is left out: it has not started.")
            continue
        if read_status(run).get("diverged"):
            notes.append(f"{run.name} diverged and is left out, which flatters its variant.")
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
