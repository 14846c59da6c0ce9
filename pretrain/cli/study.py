"""demo, efficiency, sweep and report."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pretrain.cli import options

if TYPE_CHECKING:
    from pretrain.study.sweep import Sweep


@click.command()
@click.option("--out", type=options.PATH, default="runs/demo", metavar="DIR", help="The output directory.")
@options.overrides
def demo(out: Path, overrides: tuple[str, ...]) -> None:
    """Train and compare a tiny Standard model and a tiny MA model. It takes minutes and downloads nothing."""
    from pretrain.report.results import efficiency_text
    from pretrain.study.demo import PROMPT, run_demo

    outcome = run_demo(out, overrides)
    for name, text in outcome.continuations.items():
        click.echo(f"\n{name}: {PROMPT}{text}")
    click.echo(
        "\nStandard is the baseline and MA the candidate, with one seed each. Both train with Muon, at the rates\n"
        "that equal grid searches chose for them on other text (docs/results.md)."
    )
    click.echo(efficiency_text(outcome.efficiency))
    click.echo(f"\nLoss curves: {out / 'efficiency' / 'efficiency.png'}\nReport: {outcome.report}")


class SeveralRunsAnOption(click.Command):
    """Reads `--baseline a b` as `--baseline a --baseline b`, so that a shell glob can follow the option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt_out, option = list[str](), None
        for word in args:
            if word.startswith("-"):
                option = next((name for name in ("--baseline", "--candidate") if word.split("=")[0] == name), None)
            elif option and spelt_out[-1] != option:
                spelt_out.append(option)
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


@click.command(cls=SeveralRunsAnOption)
@click.option(
    "--baseline",
    type=options.PATH,
    multiple=True,
    required=True,
    metavar="RUN...",
    help="The baseline's runs, one per seed and budget.",
)
@click.option(
    "--candidate",
    type=options.PATH,
    multiple=True,
    required=True,
    metavar="RUN...",
    help="The candidate's runs, one per seed and budget.",
)
@options.out
@click.option("--loss", type=float, help="The loss at which to compare.  [default: the highest final loss of any run]")
@click.option(
    "--metric",
    type=click.Choice(["test", "validation", "training"]),
    help="Which loss to compare.  [default: the first of these that every run has]",
)
@click.option(
    "--tokens-per-step",
    type=options.COUNT,
    multiple=True,
    metavar="N",
    help="For CSV files that count steps, as W&B's and TensorBoard's do. Given twice, the first is the baseline's and "
    "the second the candidate's.",
)
def efficiency(
    baseline: tuple[Path, ...],
    candidate: tuple[Path, ...],
    out: Path,
    loss: float | None,
    metric: str | None,
    tokens_per_step: tuple[int, ...],
) -> None:
    """Compare how many tokens runs need to reach the same loss.

    A RUN is a run directory, or a CSV file of a loss curve from another trainer, W&B or TensorBoard.
    """
    from pretrain.report.efficiency import analyse
    from pretrain.report.results import efficiency_text

    if len(tokens_per_step) > 2:
        raise click.UsageError("Give --tokens-per-step once, or once for each side.")
    sizes = tokens_per_step or (None,)
    click.echo(efficiency_text(analyse(baseline, candidate, out, loss, metric, (sizes[0], sizes[-1]))))


@click.command()
@click.argument("spec_name", metavar="SWEEP")
@options.out
@options.overrides
@click.option("--data", type=options.PATH, metavar="DIR", help="The evaluation data that `pretrain fetch` downloaded.")
@click.option(
    "--haystack",
    type=options.PATH,
    metavar="FILE",
    help="The text for the needle-in-a-haystack tasks.  [default: RULER's essays]",
)
@click.option("--no-eval", is_flag=True, help="Train and export, but do not evaluate.")
@click.option("--ranks", type=options.COUNT, help="The number of ranks per run, when training on this machine.")
@click.option(
    "--parallel", type=options.COUNT, default=1, help="How many runs to train at once on this machine's CPU cores."
)
@click.option("--nodes", type=options.COUNT, help="Submit each run to Slurm, on this many nodes.")
@options.site
@click.option("--dry-run", is_flag=True, help="Show the remaining work without starting it.")
@click.option("--winners-only", is_flag=True, hidden=True)
@options.trust_plugins
def sweep(
    spec_name: str,
    out: Path,
    overrides: tuple[str, ...],
    data: Path | None,
    haystack: Path | None,
    no_eval: bool,
    ranks: int | None,
    parallel: int,
    nodes: int | None,
    site: Path | None,
    dry_run: bool,
    winners_only: bool,
) -> None:
    """Tune, train, export and evaluate several variants, sizes and seeds.

    SWEEP is a JSON or YAML file, or the name of a shipped sweep, such as paper_main or ladder_h800.
    """
    from pretrain.cluster import checks
    from pretrain.cluster.site import load_site, under
    from pretrain.study import on_slurm
    from pretrain.study.locally import LocalRunner
    from pretrain.study.rungs import rungs_of
    from pretrain.study.spec import load_spec
    from pretrain.study.stages import EvaluationFiles
    from pretrain.study.sweep import Sweep

    spec, path = load_spec(spec_name)
    cluster = load_site(site) if nodes else None
    out = Path(under(cluster.run_root, out)) if cluster else out
    rungs = rungs_of(spec, path.parent, out, overrides, cluster.placed if cluster else lambda config: config)
    # After the rungs, so that the checkpoints that are to be scored are still kept.
    spec = spec.model_copy(update={"eval": None, "niah": None}) if no_eval else spec
    work = Sweep(spec, rungs, out, EvaluationFiles(data, haystack))
    if dry_run:
        for name, left in work.outstanding().items():
            click.echo(f"{name}: {left}")
        with checks.warning_if(dry_run):
            work.check()
        with checks.warning_if(dry_run):
            planned = on_slurm.rehearse(work, cluster, nodes) if cluster and nodes else []
            click.echo("".join(f"\n{job.script}" for job in planned), nl=False)
    elif cluster and nodes:
        given = {"out": out, "nodes": nodes, "site": site, "data": data, "haystack": haystack}
        again = [
            "sweep",
            str(path),
            "--winners-only",
            *(["--no-eval"] if no_eval else []),
            *(f"--set={o}" for o in overrides),
        ]
        again += [f"--{name}={value}" for name, value in given.items() if value]
        if numbers := on_slurm.submit(work, cluster, nodes, None if winners_only else again):
            last = "submits the winners' runs, and a job that writes" if work.open_trials() else "writes"
            click.echo(f"Submitted jobs {', '.join(numbers)}. The last one {last} {out / 'report'}.")
        else:
            click.echo("There is nothing to submit.")
    else:
        _conclude(work, out, failed=LocalRunner(work, ranks, parallel).run())


def _conclude(work: "Sweep", out: Path, failed: list[str]) -> None:
    from pretrain.study.grid import describe

    searches = work.searches()
    for name, search in searches.items():
        if search.best:
            click.echo(
                f"{name}: the best validation loss, {search.best.loss:.4f}, is at {describe(search.best.point)}."
            )
        for warning in search.warnings():
            click.echo(f"Warning: {name}: {warning}", err=True)
    if changed := work.changed_runs():
        click.echo(
            f"Warning: {', '.join(changed)} went on with other settings, and so differs from a fresh run.",
            err=True,
        )
    if failed:
        click.echo(
            f"These runs did not finish: {', '.join(failed)}. Fix any error above, then run the same command again.",
            err=True,
        )
    if diverged := work.diverged_runs():
        click.echo(
            f"{'. '.join(diverged)}. To try such a run again, change its settings or delete its directory.", err=True
        )
    if failed or diverged or not all(search.best for search in searches.values()):
        sys.exit(1)
    click.echo(
        f"All {len(work.runs())} runs are done. To compare them, run: pretrain report {out} --out {out / 'report'}"
    )


@click.command()
@click.argument("folders", type=options.PATH, nargs=-1, required=True, metavar="SWEEP_OR_RUN...")
@options.out
@click.option(
    "--baseline",
    metavar="NAME",
    help="The variant to compare the others with.  [default: the sweep's baseline, or the first run]",
)
def report(folders: tuple[Path, ...], out: Path, baseline: str | None) -> None:
    """Write an HTML report of sweeps or runs. Figures are also saved as PDF and CSV, and tables as LaTeX."""
    from pretrain.study.report import write_report

    click.echo(write_report(folders, out, baseline))


COMMANDS = [demo, efficiency, sweep, report]
