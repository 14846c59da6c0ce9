"""status, stop and verify."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from pretrain.cli import options

NONE = "–"


@click.command()
@click.argument("folders", type=options.PATH, nargs=-1, metavar="[RUN]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(folders: tuple[Path, ...], as_json: bool) -> None:
    """List runs with their state, step, loss and speed. A RUN may also be a directory of runs, by default `runs`."""
    from pretrain.cluster.listing import list_runs
    from pretrain.report.table import Table
    from pretrain.runs.status import slow_phrase, spike_notes

    runs = list_runs(folders or [Path("runs")])
    header = ["run", "state", "step", "loss", "tokens/s", "time left", "Slurm job"]
    notes = [note for run in runs for note in spike_notes(Path(run["run"]), run)]
    for run in runs:
        notes += [f"{Path(run['run']).name}: {slow_phrase(**slow)}" for slow in run["slow_ranks"]]
        if run["state"] in ("dead", "queued") and (event := run["last_event"]) and event["kind"] != "interruption":
            notes.append(f"{Path(run['run']).name}, {event['time']}: {event['text'].partition(chr(10))[0]}")
    click.echo(json.dumps(runs, indent=2) if as_json else Table(header, list(map(_status_row, runs)), notes).as_text())


def _status_row(run: dict[str, Any]) -> list[str]:
    left = run["seconds_left"]
    return [
        run["run"],
        " ".join(filter(None, [run["state"], run["cause"]])),
        f"{run['step']}" + (f"/{run['last_step']}" if run["last_step"] else ""),
        NONE if run["loss"] is None else f"{run['loss']:.5g}",
        NONE if run["tokens_per_second"] is None else f"{run['tokens_per_second']:,.0f}",
        NONE if left is None else f"{left // 3600}:{left // 60 % 60:02d}:{left % 60:02d}",
        run["slurm_job"] or NONE,
    ]


@click.command()
@click.argument("run", type=options.PATH)
def stop(run: Path) -> None:
    """Save and end a run, from any machine that sees its directory. Its Slurm jobs are not started again."""
    from pretrain.cluster.stopping import stop_run

    click.echo(stop_run(run))


@click.command()
@click.argument("paths", type=options.PATH, nargs=-1, required=True, metavar="PATH...")
@options.trust_plugins
def verify(paths: tuple[Path, ...]) -> None:
    """Check every byte of prepared data, a run, a checkpoint, a sweep, an export or a report.

    It also checks that what was made from something else still matches it. The exit code is 1 if anything does not.
    """
    from pretrain.study.verify import problems_of

    failed = False
    for path in paths:
        problems = list(problems_of(path))
        click.echo("\n".join(problems) or f"{path} is sound.")
        failed |= bool(problems)
    sys.exit(int(failed))


COMMANDS = [status, stop, verify]
