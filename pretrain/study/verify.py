"""`pretrain verify`: the full check of any link of the chain, which reads every byte."""

from collections.abc import Iterator
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.provenance import changed_files, read_record
from pretrain.config.stored import is_run
from pretrain.data import corpus
from pretrain.data.manifest import MANIFEST
from pretrain.report.results import read_result
from pretrain.runs.status import read_status, requested_config, state_phrase
from pretrain.study.gather import is_of_run, origin_of_report, result_path
from pretrain.study.index import INDEX, read_index
from pretrain.study.stages import Training


def problems_of(path: Path) -> Iterator[str]:
    if (path / MANIFEST).is_file():
        yield from corpus.damage(path).values()
    elif (path / store.CHECKSUMS).is_file() or (path / store.DESCRIPTION).is_file():
        yield from (f"{path} is damaged: {problem}." for problem in [store.damage(path)] if problem)
    elif is_run(path):
        yield from _run_problems(path)
    elif (path / INDEX).is_file():
        entries = read_index(path).values()
        names = {name for entry in entries for name in (*entry["runs"], *(trial["run"] for trial in entry["trials"]))}
        for run in (path / name for name in sorted(names) if is_run(path / name)):
            yield from _run_problems(run)
    elif record := read_record(path):
        yield from (f"{path}: {change}." for change in changed_files(path, record["files"]).values())
        if record["kind"] == "report":
            now = origin_of_report([Path(run) for run in record["made_from"]])
            stale = [run for run in now if now[run] != record["made_from"].get(run)]
            yield from (
                f"{run} has changed or moved since {path} was written. Write the report again." for run in stale
            )
    else:
        raise UserError(
            f"{path} has no checksums to verify. Give prepared data, a run, a checkpoint or a sweep, or an export or "
            "a report that this release wrote."
        )


def _run_problems(run: Path) -> Iterator[str]:
    status = read_status(run)
    if status.get("state") == "diverged":
        yield f"{run} {state_phrase(status)}."
    if config := requested_config(run):
        yield from (
            f"{run} was made from other inputs than it has now. {line}."
            for line in Training().differences(config) or ()
        )
    for checkpoint in store.checkpoints_in(run).values():
        yield from problems_of(checkpoint)
    if export := read_record(run / "export"):
        yield from problems_of(run / "export")
        if not is_of_run(export, run, status):
            yield f"{run / 'export'} was not made from a checkpoint that the run has now. Export it again."
    for path in filter(None, (result_path(run, kind) for kind in ("eval", "niah"))):
        if not is_of_run(read_result(path), run, status):
            yield f"{path} scored other weights than the run has now. Evaluate it again."
