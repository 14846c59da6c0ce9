"""Finds the results that a report is made of."""

import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.provenance import digest, files_digest
from pretrain.compare.comparable import change_notes, same_tokenizer, seed_differences, why_incomparable
from pretrain.compare.csv_curves import NoValidation
from pretrain.compare.curves import Curve, has_test_loss, read_curve
from pretrain.config.schema import RunConfig
from pretrain.config.stored import is_run
from pretrain.report.results import metric_key, read_result
from pretrain.runs.records import METRICS, read_records
from pretrain.runs.status import final_checkpoint_digest, read_status, spike_notes, state_phrase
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
    # Of checkpoints along the runs.
    earlier_evals: list[dict[str, Any]]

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
    warnings: list[str]
    runs: list[Path]

    def baseline_of(self, group: Group) -> Group | None:
        """The baseline's group at the same rung, if its losses are on the same scale."""
        alike = [other for other in self.groups if other.variant == group.baseline != group.variant]
        alike = [other for other in alike if not why_incomparable(other.curves[0], group.curves[0])]
        same_rung = (group.size, group.size and group.config.train.tokens)
        return next((g for g in alike if (g.size, g.size and g.config.train.tokens) == same_rung), None)

    def by_tokenizer(self) -> list[list[Group]]:
        parts: list[list[Group]] = []
        for group in self.groups:
            for part in parts:
                if all(same_tokenizer(other.curves[0], group.curves[0]) for other in part):
                    part.append(group)
                    break
            else:
                parts.append([group])
        return parts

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
        elif (folder / METRICS).is_file() or is_run(folder):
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
    runs = [run for entry in entries.values() for run in entry.runs]
    statuses = {run: read_status(run) for run in runs}
    diverged = [run for run in runs if statuses[run].get("state") == "diverged"]
    warnings = [
        f"{run.name} {state_phrase(statuses[run])} and is left out, which flatters its variant." for run in diverged
    ]
    warnings += [note for run in runs for note in spike_notes(run, statuses[run])]
    curves, notes = _best_curves([run for run in runs if run not in diverged])
    notes += [f"{name} is left out: its grid has no winner." for name, entry in entries.items() if not entry.runs]
    if not (curves or diverged):
        raise UserError(f"There is nothing to report yet. {' '.join(notes[:1])}")
    groups = []
    for name, entry in entries.items():
        for suffix, kept in _seeds(name, [run for run in entry.runs if run in curves], curves, warnings).items():
            evals, niahs = (_results(kept, curves, kind, warnings) for kind in ("eval", "niah"))
            about = name + suffix, entry.variant + suffix, entry.size, baseline or entry.baseline, entry.points_tried
            groups.append(
                Group(*about, [curves[run] for run in kept], evals, niahs, _earlier_results(kept, curves, warnings))
            )
    warnings += [note for curve in curves.values() for note in change_notes(curve)]
    notes += [
        f"{run.name} branched from {branch['parent']} at step {branch['step']:,}, and shares its curve up to there."
        for run in curves
        if (branch := statuses[run].get("branch"))
    ]
    if searches and groups and groups[0].curves[0].metric != "test":
        notes.append("Not every run has a test loss, so these losses flatter the variants that were tuned on them.")
    return Study(groups, searches, notes, warnings, runs)


def _seeds(name: str, runs: list[Path], curves: dict[Path, Curve], warnings: list[str]) -> dict[str, list[Path]]:
    """The runs that can be pooled, by a suffix for their group's name. That is empty if they all can."""
    if finished := [run for run in runs if curves[run].finished]:
        unfinished = (run for run in runs if run not in finished)
        warnings += [
            f"{run.name} {state_phrase(curves[run].status)}, so it is left out of {name}." for run in unfinished
        ]
    pools: list[list[Path]] = []
    for run in finished or runs:
        if pool := next((pool for pool in pools if not seed_differences(curves[pool[0]], curves[run])), None):
            pool.append(run)
        else:
            pools.append([run])
    for pool in pools[1:]:
        lines = "; ".join(seed_differences(curves[pools[0][0]], curves[pool[0]]))
        warnings.append(f"The runs of {name} are not seeds of one experiment, so they are shown apart. {lines}.")
    return {(f" ({pool[0].name})" if len(pools) > 1 else ""): pool for pool in pools}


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
    metrics = (["test"] if all(map(has_test_loss, started)) else []) + ["validation", "training"]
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
        if missing := [name for name in (METRICS, "config.json") if not (run / name).is_file()]:
            reason = f"its {missing[0]} is lost" if store.checkpoints_in(run) else "it has not started"
            notes.append(f"{run.name} is left out: {reason}.")
            continue
        try:
            curves[run] = read_curve(run, metric)
        except UserError as error:
            status = read_status(run)
            state = f", and {state_phrase(status)}" if status.get("state") != "finished" else ""
            reason = f"it has too few validation points{state}." if isinstance(error, NoValidation) else str(error)
            notes.append(f"{run.name} is left out: {reason}")
    return curves, notes


def result_path(run: Path, kind: str) -> Path | None:
    return next((path for path in (run / kind / f"{kind}.json", run / f"{kind}.json") if path.is_file()), None)


def checkpoint_scores_folder(run: Path, step: int) -> Path:
    return run / "eval" / store.step_folder(run, step).name


def _earlier_result_paths(run: Path) -> list[Path]:
    return sorted(run.glob("eval/step-*/eval.json"))


def _earlier_results(runs: list[Path], curves: dict[Path, Curve], warnings: list[str]) -> list[dict[str, Any]]:
    results = []
    for run in runs:
        for path in _earlier_result_paths(run):
            if is_of_run(result := read_result(path), run, curves[run].status):
                results.append(result)
            else:
                warnings.append(f"{path} is left out: it scored other weights than those of {run.name}.")
        results += _scores_in_metrics(run)
    return results


def _scores_in_metrics(run: Path) -> list[dict[str, Any]]:
    """Those of validation.tasks, in the shape of an eval.json."""
    return [
        {
            "training_state": {"tokens": record["tokens"]},
            "results": {
                task: {metric_key(label): value for label, value in scores.items()}
                for task, scores in record["tasks"].items()
            },
        }
        for record in read_records(run / METRICS).sound
        if record.get("tasks")
    ]


def is_of_run(result: dict[str, Any], run: Path, status: dict[str, Any]) -> bool:
    """Whether it scored one of the run's checkpoints. An earlier release's result does not say."""
    digests = {final_checkpoint_digest(run, status), *map(store.digest_of, store.checkpoints_in(run).values())} - {None}
    digests |= {milestone["digest"] for milestone in status.get("milestones", ())}
    return "made_from" not in result or not digests or result["made_from"].get("checkpoint") in digests


def _results(runs: list[Path], curves: dict[Path, Curve], kind: str, warnings: list[str]) -> list[dict[str, Any]]:
    results = []
    for run, path in ((run, path) for run in runs if (path := result_path(run, kind))):
        result, status = read_result(path), curves[run].status
        if not is_of_run(result, run, status):
            warnings.append(f"{path} is left out: it scored other weights than those of {run.name}. Evaluate it again.")
            continue
        step, newest = (result["training_state"] or {}).get("step"), status.get("checkpoint_step")
        result["partial"] += [f"it scored step {step}, and the run is at {newest}."] if step != newest else []
        results.append(result)
    return results


def origin_of_report(runs: Sequence[Path]) -> dict[str, str]:
    """A digest of all that a report reads from each run."""
    results = {run: [result_path(run, "eval"), result_path(run, "niah"), *_earlier_result_paths(run)] for run in runs}
    inputs = {run: [run / METRICS, run / "config.json", *results[run]] for run in runs}
    return {
        str(run): digest(
            [read_status(run).get("state"), files_digest(file for file in files if file and file.is_file())]
        )
        for run, files in inputs.items()
    }
