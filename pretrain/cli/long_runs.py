"""batch, profile and amend."""

import json
from pathlib import Path

import click

from pretrain.cli import options


@click.command()
@click.argument("run", metavar="RUN_OR_CONFIG")
@click.option("--step", type=options.COUNT, required=True, help="The step whose batch to print.")
@options.overrides
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which also has the token IDs and which are learnt.")
def batch(run: str, step: int, overrides: tuple[str, ...], as_json: bool) -> None:
    """Print the text of a step's batch, with the source of each sequence."""
    from pretrain.runs.batch_text import batch_of, batch_text

    found = batch_of(run, overrides, step)
    click.echo(json.dumps(found) if as_json else batch_text(found))


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--steps", type=click.IntRange(1, 100), default=1, help="The number of steps to trace.")
@click.option(
    "--ranks", type=options.Several(click.IntRange(min=0)), default="0", help="The ranks to trace, separated by commas."
)
def profile(run: Path, steps: int, ranks: list[int]) -> None:
    """Have a running job write profiler traces of its next steps, and print where they are."""
    from pretrain.runs.requests import ask, wait_for_files

    names = ask(run, {"steps": steps, "ranks": ranks})["files"]
    wait_for_files(run, files := [run / "profiles" / name for name in names])
    click.echo("\n".join(map(str, files)))


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--config", "name", metavar="C", help="The edited config.  [default: the job's own]")
@options.overrides
@options.site
def amend(run: Path, name: str | None, overrides: tuple[str, ...], site: Path | None) -> None:
    """Change the later phases, or the batches to skip, of a job that is running or queued.

    A running job saves, and goes on in the same processes.
    """
    from pretrain.cluster.amend import amend
    from pretrain.cluster.site import load_site

    if not (name or overrides):
        raise click.UsageError("Give --config or --set.")
    click.echo(amend(run, name, overrides, load_site(site)))


COMMANDS = [batch, profile, amend]
