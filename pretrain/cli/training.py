"""train, plan, submit and doctor."""

import json
import sys
from pathlib import Path

import click

from pretrain.cli import options
from pretrain.plan.hardware import GPUS, speeds_of


@click.command()
@options.config
@options.overrides
@click.option(
    "--ranks",
    type=options.COUNT,
    help="The number of processes to start.  [default: one per GPU, or on a CPU the fewest that work]",
)
@options.allow_changes
@options.from_step
def train(name: str, overrides: tuple[str, ...], ranks: int | None, allow_changes: bool, from_step: int | None) -> None:
    """Train on this machine. If the run has a checkpoint, training resumes from it."""
    from pretrain.runs.launching import train_here
    from pretrain.runs.resume import ResumeOptions

    sys.exit(train_here(name, overrides, ranks, ResumeOptions(allow_changes, from_step)))


@click.command()
@options.optional_config
@click.option("--sweep", metavar="SWEEP", help="Estimate the hours of a whole sweep instead of one config.")
@options.overrides
@click.option(
    "--gpus", type=options.COUNT, default=8, help="The total number of GPUs. With --gpu cpu, it is the number of ranks."
)
@click.option("--gpu", type=click.Choice([*GPUS, "cpu"], case_sensitive=False), default="H800", help="The GPU model.")
@click.option("--gpus-per-node", type=options.COUNT, default=8, help="The number of GPUs per node.")
@click.option(
    "--host-memory", type=options.Number(0, 1e6, min_open=True), default=512, help="The host memory per node, in GiB."
)
@click.option(
    "--hardware",
    type=options.PATH,
    metavar="FILE",
    help="A JSON file of speeds that replace the assumed ones in the predicted step.",
)
@click.option(
    "--trace", is_flag=True, help="Also run the real step at full size, as one rank, on tensors that take no memory."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(
    name: str | None,
    sweep: str | None,
    overrides: tuple[str, ...],
    gpus: int,
    gpu: str,
    gpus_per_node: int,
    host_memory: float,
    hardware: Path | None,
    trace: bool,
    as_json: bool,
) -> None:
    """Estimate a run's memory, communication, step time and duration. It needs no GPU and no data."""
    from pretrain.cli.plan_text import plan_text, sweep_plan_text
    from pretrain.config.load import load_config
    from pretrain.plan.estimate import Cluster, make_plan
    from pretrain.study.cost import plan_sweep
    from pretrain.study.rungs import rungs_of
    from pretrain.study.spec import load_spec
    from pretrain.trace.launch import trace_step

    cluster, speeds = Cluster(gpus, gpu, min(gpus_per_node, gpus), host_memory), speeds_of(gpu, hardware)
    if name and not sweep:
        config = load_config(name, overrides)
        result, as_text = make_plan(config, cluster, speeds), plan_text
        if trace:
            result["traced"] = trace_step(
                config.after(0), gpus, cluster.gpus_per_node, GPUS[gpu].generation if gpu in GPUS else None
            )
    elif name or not sweep:
        raise click.UsageError("Give either --config or --sweep.")
    elif trace:
        raise click.UsageError("--trace takes one config. Give it --config instead of --sweep.")
    elif speeds is None:
        raise click.UsageError("The hours of a sweep on CPUs need their speeds. Give them with --hardware.")
    else:
        spec, path = load_spec(sweep)
        result, as_text = plan_sweep(rungs_of(spec, path.parent, Path(), overrides), cluster, speeds), sweep_plan_text
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@click.command()
@options.config
@options.overrides
@click.option(
    "--nodes",
    type=options.COUNT,
    required=True,
    help="The number of nodes. With --prepare, it is the number of tasks in the job array.",
)
@click.option(
    "--gpus-per-node",
    type=click.IntRange(min=0),
    help="The number of GPUs per node. 0 trains on CPUs.  [default: from the site file, or 8]",
)
@click.option("--tasks-per-node", type=options.COUNT, help="The number of ranks per node.  [default: one per GPU]")
@click.option(
    "--time",
    help="The time limit in sbatch's format. The job saves and requeues before the limit.  [default: from the site "
    "file, or 24:00:00]",
)
@click.option("--partition", help="The Slurm partition.  [default: from the site file]")
@click.option("--account", help="The Slurm account.  [default: from the site file]")
@click.option(
    "--sbatch",
    multiple=True,
    metavar="OPTION[=VALUE]",
    help="Pass another option to sbatch, such as qos=high. This option can be repeated.",
)
@options.site
@click.option(
    "--prepare", is_flag=True, help="Prepare the data instead of training, with a job array followed by a merge job."
)
@options.allow_changes
@options.from_step
@click.option(
    "--dry-run", is_flag=True, help="Make the checks and print the job script, without writing or submitting anything."
)
def submit(
    name: str,
    overrides: tuple[str, ...],
    nodes: int,
    sbatch: tuple[str, ...],
    site: Path | None,
    prepare: bool,
    allow_changes: bool,
    from_step: int | None,
    dry_run: bool,
    **site_flags: str | int | None,
) -> None:
    """Submit a training run, or its data preparation, to Slurm."""
    from pretrain.cluster import checks, jobs
    from pretrain.cluster.site import load_site
    from pretrain.config.load import load_config
    from pretrain.evaluation.scorers import check_tasks
    from pretrain.runs.resume import ResumeOptions

    cluster = load_site(site, site_flags, sbatch)
    config = cluster.placed(load_config(name, overrides))
    dependency = None
    if prepare:
        chain = jobs.preparation(config, cluster, nodes)
    else:
        resume = ResumeOptions(allow_changes, from_step)
        chain = [jobs.training(config, cluster, nodes, resume)]
        dependency = checks.check_training(config, name, cluster, nodes, resume, dry_run)
        with checks.warning_if(dry_run):
            check_tasks(config)
            checks.warn_if_queued(config)
    if dry_run:
        with checks.warning_if(dry_run):
            jobs.rehearse(chain[0])
        click.echo("\n".join(job.script for job in chain), nl=False)
        return
    numbers = jobs.submit_chain(chain) if prepare else [jobs.submit(chain[0], dependency)]
    for job, number in zip(chain, numbers, strict=True):
        click.echo(f"Submitted job {number}. Its script and log are in {job.folder}")


@click.command()
@options.optional_config
@options.overrides
@click.option(
    "--ranks", type=options.COUNT, help="The number of ranks to test with.  [default: one per GPU, or 2 on a CPU]"
)
@click.option(
    "--out", type=options.PATH, default="runs/doctor", metavar="DIR", help="The directory for the measured speeds."
)
def doctor(name: str | None, overrides: tuple[str, ...], ranks: int | None, out: Path) -> None:
    """Check that this node can train: library versions, compiler, devices, collectives and a few real steps.

    With --config, the steps use a few layers of that config, in its own layout, kernels and precision. The node's
    speeds are then measured too, for `plan --hardware`.
    """
    from pretrain.config.load import load_config
    from pretrain.doctor.checks import examine

    if overrides and not name:
        raise click.UsageError("--set needs --config.")
    for finding in examine(load_config(name, overrides) if name else None, ranks, out):
        click.echo(f"{'ok' if finding.passed else 'FAILED':<7}{finding.name:<13}{finding.detail}")
        if not finding.passed:
            sys.exit(1)
    click.echo("This node is ready.")


COMMANDS = [train, plan, submit, doctor]
