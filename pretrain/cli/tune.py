"""tune."""

import shlex
from pathlib import Path

import click

from pretrain.cli import options
from pretrain.common.errors import UserError


@click.command()
@options.config
@options.overrides
@click.option("--out", type=options.PATH, required=True, metavar="FILE", help="The config file to write.")
@click.option(
    "--ranks", type=options.COUNT, help="The number of ranks.  [default: one per GPU, or on a CPU the fewest that work]"
)
@click.option("--steps", type=options.COUNT, default=5, help="The number of timed steps for each layout.")
@click.option("--submit", is_flag=True, help="Tune on one node of the Slurm cluster instead of on this machine.")
@options.site
@click.option("--dry-run", is_flag=True, help="With --submit, print the job script without submitting it.")
def tune(
    name: str,
    overrides: tuple[str, ...],
    out: Path,
    ranks: int | None,
    steps: int,
    submit: bool,
    site: Path | None,
    dry_run: bool,
) -> None:
    """Time the layouts that fit on this machine, and write a config with the fastest. It needs no data."""
    from pretrain.common.files import write_json
    from pretrain.common.ownership import require_ours
    from pretrain.config.load import as_overrides, config_arguments, extending, load_config
    from pretrain.runtime.resources import local_gpus

    config = load_config(name, overrides)
    if out.exists():
        raise UserError(f"{out} exists. Choose another --out, or remove it first.")
    if (site or dry_run) and not submit:
        raise UserError("--site and --dry-run need --submit.")
    if submit:
        _submit([*config_arguments(name, overrides), f"--steps={steps}"], out, ranks, site, dry_run)
        return

    from pretrain.bench.tune import Tuner

    out.parent.mkdir(parents=True, exist_ok=True)
    tuner = Tuner(config, ranks or local_gpus() or config.parallel.fewest_ranks, steps)
    best = tuner.search()
    click.echo(tuner.table().as_text())
    # A config's run_dir would otherwise follow its file's name, and a run that has begun would start again.
    settings = [*overrides, *as_overrides({"run_dir": config.run_dir} | best.changes)]
    require_ours(out.parent, [out.name], own=set())  # it may have appeared during the search
    write_json(out, extending(name, settings, out.parent))
    click.echo(
        f"Wrote {out}. To train with it, run: pretrain train --config {shlex.quote(str(out))} --ranks {tuner.ranks}"
    )


def _submit(arguments: list[str], out: Path, ranks: int | None, site: Path | None, dry_run: bool) -> None:
    from pretrain.cluster import checks, jobs
    from pretrain.cluster.site import load_site

    cluster = load_site(site)
    words = ["pretrain", "tune", *arguments, f"--out={out.absolute()}", f"--ranks={ranks or cluster.tasks}"]
    job = jobs.on_whole_node(out.parent, cluster, "tune", shlex.join(words))
    if dry_run:
        with checks.warning_if(dry_run):
            jobs.rehearse(job)
        click.echo(job.script, nl=False)
    else:
        click.echo(f"Submitted job {jobs.submit(job)}. It will write {out}. Its script and log are in {job.folder}")


COMMANDS = [tune]
