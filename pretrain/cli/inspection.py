"""status and verify."""

import json
import sys
from pathlib import Path

import click

from pretrain.cli import options


@click.command()
@click.argument("folders", type=options.PATH, nargs=-1, metavar="[RUN]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(folders: tuple[Path, ...], as_json: bool) -> None:
    """List runs with their state and step. A RUN may also be a directory of runs, by default `runs`."""
    from pretrain.analysis.table import Table
    from pretrain.runs.listing import list_runs

    runs = list_runs(folders or [Path("runs")])
    rows = [
        [
            run["run"],
            run["state"] + f" at step {run['diverged_at']}" * bool(run["diverged_at"]),
            str(run["step"]),
            "–" if run["loss"] is None else f"{run['loss']:.5g}",
        ]
        for run in runs
    ]
    click.echo(json.dumps(runs, indent=2) if as_json else Table(["run", "state", "step", "loss"], rows).as_text())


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


COMMANDS = [status, verify]
