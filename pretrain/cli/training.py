"""train, plan, submit and doctor."""

import json
import sys
from pathlib import Path

import click

from pretrain.analysis.hardware import GPUS
from pretrain.cli import options


@click.command()
@options.config
@options.overrides
@click.option("--ranks", type=options.COUNT, help="[default: one for each GPU; without any, parallel.tensor]")
@options.allow_changes
def train(name: str, overrides: tuple[str, ...], ranks: int | None, allow_changes: bool) -> None:
    """Train on this machine, and resume if the run has a checkpoint."""
    from pretrain.runtime.launcher import train_here

    sys.exit(train_here(name, overrides, ranks, allow_changes))


@click.command()
@options.config
@options.overrides
@click.option("--gpus", type=options.COUNT, default=8, help="GPUs in all; with --gpu cpu, ranks.")
@click.option("--gpu", type=click.Choice([*GPUS, "cpu"], case_sensitive=False), default="H800", help="Their kind.")
@click.option("--gpus-per-node", type=options.COUNT, default=8)
@click.option("--host-memory", type=click.FloatRange(0, 1e6, min_open=True), default=512, help="GiB on each node.")
@click.option("--mfu", type=click.FloatRange(0, 1, min_open=True), default=0.4, help="The share of peak to assume.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(
    name: str,
    overrides: tuple[str, ...],
    gpus: int,
    gpu: str,
    gpus_per_node: int,
    host_memory: float,
    mfu: float,
    as_json: bool,
) -> None:
    """Size a run without building it."""
    from pretrain.analysis.plan import Cluster, make_plan
    from pretrain.cli.plan_text import plan_text
    from pretrain.config.load import load_config

    result = make_plan(load_config(name, overrides), Cluster(gpus, gpu, min(gpus_per_node, gpus), host_memory, mfu))
    click.echo(json.dumps(result, indent=2) if as_json else plan_text(result))


@click.command()
@options.config
@options.overrides
@click.option("--nodes", type=options.COUNT, required=True, help="With --prepare, the array's parts.")
@click.option("--gpus-per-node", type=click.IntRange(min=0), help="0 trains on CPUs.  [default: the site's, or 8]")
@click.option("--tasks-per-node", type=options.COUNT, help="[default: one for each GPU]")
@click.option("--time", help="The limit of one start, as sbatch takes it.  [default: the site's, or 24:00:00]")
@click.option("--partition")
@click.option("--account")
@click.option("--sbatch", multiple=True, metavar="OPTION[=VALUE]", help="Any other sbatch option, such as qos=high.")
@options.site
@click.option("--prepare", is_flag=True, help="Submit `prepare` as an array and a merge, in place of training.")
@options.allow_changes
@click.option("--dry-run", is_flag=True, help="Print the job, and write nothing.")
def submit(
    name: str,
    overrides: tuple[str, ...],
    nodes: int,
    sbatch: tuple[str, ...],
    site: Path | None,
    prepare: bool,
    allow_changes: bool,
    dry_run: bool,
    **site_flags: str | int | None,
) -> None:
    """Write a Slurm job and submit it."""
    from pretrain.cluster import jobs
    from pretrain.cluster.site import load_site
    from pretrain.config.load import load_config

    cluster = load_site(site, site_flags, sbatch)
    config = cluster.placed(load_config(name, overrides))
    if not (prepare or dry_run):
        jobs.require_data(config, name)
    chain = (
        jobs.preparation(config, cluster, nodes) if prepare else [jobs.training(config, cluster, nodes, allow_changes)]
    )
    if dry_run:
        click.echo("\n".join(job.script for job in chain), nl=False)
        return
    for job, number in zip(chain, jobs.submit_chain(chain), strict=True):
        click.echo(f"Submitted job {number}. Its script and log are in {job.folder}")


@click.command()
@click.option("--ranks", type=options.COUNT, help="[default: one for each GPU; without any, 2]")
def doctor(ranks: int | None) -> None:
    """Check this node: versions, compiler, devices, collectives and real steps."""
    from pretrain.cluster.doctor import examine

    for finding in examine(ranks):
        click.echo(f"{'ok' if finding.passed else 'FAILED':<7}{finding.name:<13}{finding.detail}")
        if not finding.passed:
            sys.exit(1)
    click.echo("This node is ready.")


COMMANDS = [train, plan, submit, doctor]
