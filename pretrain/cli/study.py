"""demo, efficiency, sweep and report."""

import sys
from pathlib import Path

import click

from pretrain.cli import options


@click.command()
@click.option("--out", type=options.PATH, default="runs/demo", metavar="DIR", help="The folder to write.")
@options.overrides
def demo(out: Path, overrides: tuple[str, ...]) -> None:
    """From text to a report in minutes, Standard beside MA, with no download."""
    from pretrain.analysis.results import efficiency_text
    from pretrain.study.demo import PROMPT, run_demo

    outcome = run_demo(out, overrides)
    for name, text in outcome.continuations.items():
        click.echo(f"\n{name}: {PROMPT}{text}")
    click.echo(
        f"\nStandard is the baseline and MA the candidate, with one seed each.\n{efficiency_text(outcome.efficiency)}"
    )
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
    "--baseline", type=options.PATH, multiple=True, required=True, metavar="RUN...", help="One for each seed."
)
@click.option(
    "--candidate", type=options.PATH, multiple=True, required=True, metavar="RUN...", help="One for each seed."
)
@options.out
@click.option("--loss", type=float, help="The loss to match.  [default: the worst of the final ones]")
@click.option("--metric", type=click.Choice(["validation", "training"]), help="[default: validation, if all have it]")
def efficiency(
    baseline: tuple[Path, ...], candidate: tuple[Path, ...], out: Path, loss: float | None, metric: str | None
) -> None:
    """Compare the tokens that runs need to reach one loss. A RUN is a run folder, or a CSV of tokens and loss."""
    from pretrain.analysis.efficiency import analyse
    from pretrain.analysis.results import efficiency_text

    click.echo(efficiency_text(analyse(baseline, candidate, out, loss, metric)))


@click.command()
@click.argument("spec_name", metavar="SWEEP")
@options.out
@options.overrides
@click.option("--data", type=options.PATH, metavar="DIR", help="The evaluation data that `fetch` got.")
@click.option("--haystack", type=options.PATH, metavar="FILE", help="For NIAH, in place of RULER's essays.")
@click.option("--no-eval", is_flag=True, help="Train and export only.")
@click.option("--ranks", type=options.COUNT, help="Of each run on this machine.")
@click.option("--parallel", type=options.COUNT, default=1, help="Runs at a time on this machine's CPU cores.")
@click.option("--nodes", type=options.COUNT, help="Submit each run to Slurm, on this many nodes.")
@options.site
@click.option("--dry-run", is_flag=True, help="Show what is left to do.")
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
) -> None:
    """Train, export and evaluate variants over seeds. SWEEP is a file, paper_main, paper_ablations or cpu."""
    from pretrain.cluster.site import load_site, under
    from pretrain.study.spec import load_spec, runs_of
    from pretrain.study.stages import EvaluationFiles
    from pretrain.study.sweep import Sweep

    spec, path = load_spec(spec_name)
    spec = spec.model_copy(update={"eval": None, "niah": None}) if no_eval else spec
    cluster = load_site(site) if nodes else None
    out = Path(under(cluster.run_root, out)) if cluster else out
    runs = runs_of(spec, path.parent, out, overrides)
    runs = [run._replace(config=cluster.placed(run.config)) for run in runs] if cluster else runs
    work = Sweep(spec, runs, out, EvaluationFiles(data, haystack))
    if dry_run:
        for name, stages in work.outstanding().items():
            click.echo(f"{name}: {', '.join(stages) or 'done'}")
        for chain in work.slurm_jobs(cluster, nodes) if cluster and nodes else []:
            click.echo("".join(f"\n{job.script}" for job in chain), nl=False)
    elif cluster and nodes:
        numbers = work.submit(cluster, nodes)
        click.echo(
            f"Submitted jobs {', '.join(numbers)}. The last writes {out / 'report'}."
            if numbers
            else "Nothing to submit."
        )
    elif failed := work.run_here(ranks, parallel):
        click.echo(f"Not finished: {', '.join(failed)}. The same command goes on with them.", err=True)
        sys.exit(1)
    else:
        click.echo(f"All {len(runs)} runs are done. Next: pretrain report {out} --out {out / 'report'}")


@click.command()
@click.argument("folders", type=options.PATH, nargs=-1, required=True, metavar="SWEEP_OR_RUN...")
@options.out
@click.option(
    "--baseline", metavar="NAME", help="The variant to compare with.  [default: the sweep's, or the first run]"
)
def report(folders: tuple[Path, ...], out: Path, baseline: str | None) -> None:
    """Gather results into one page, with each figure as PDF and CSV and each table as LaTeX."""
    from pretrain.study.report import write_report

    click.echo(write_report(folders, out, baseline))


COMMANDS = [demo, efficiency, sweep, report]
