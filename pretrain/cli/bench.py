"""bench train, bench overlap, bench inference and bench scaling."""

import tempfile
from pathlib import Path

import click

from pretrain.cli import options
from pretrain.common.files import json_bytes

LINES = ["ma", "standard", "llama_eager", "llama_compiled", "stock_ma"]
out_option = click.option(
    "--out", type=options.PATH, default="runs/bench", metavar="DIR", help="The directory for the results."
)


@click.group()
def bench() -> None:
    """Measure speed and memory against baselines. Run these on an otherwise idle machine."""


@bench.command()
@click.option("--config", "name", default="ma_bench_cpu", metavar="C", help=options.CONFIG_HELP)
@options.overrides
@click.option(
    "--ranks",
    type=options.COUNTS,
    help="The numbers of ranks to try, separated by commas.  [default: one rank per GPU, or 1,2 on a CPU]",
)
@click.option(
    "--lines",
    type=options.Several(click.Choice(LINES)),
    help="The trainers to compare, separated by commas.  [default: all that the model has]",
)
@click.option("--steps", type=options.COUNT, default=5, help="The number of timed steps for each trainer.")
@click.option("--warmup", type=options.COUNT, default=2, help="The number of untimed steps before them.")
@out_option
def train(
    name: str,
    overrides: tuple[str, ...],
    ranks: list[int] | None,
    lines: list[str] | None,
    steps: int,
    warmup: int,
    out: Path,
) -> None:
    """Compare our MA and Standard training with transformers' Llama under stock DeepSpeed.

    With n-grams, Engram, experts or layer types, the only baseline is our Standard: the same model without tables.
    """
    from pretrain.bench.train import bench_train, train_table
    from pretrain.common.ownership import Outputs
    from pretrain.config.load import load_config
    from pretrain.runtime.resources import local_gpus

    config, runs = load_config(name, overrides), []
    outputs = Outputs(out, "train", ["train.json"])
    for count in ranks or ([local_gpus()] if local_gpus() else [1, 2]):
        runs.append(bench_train(config, count, lines, steps, warmup))
        outputs.publish({"train.json": json_bytes({"format_version": 1, "config": config.model_dump(), "runs": runs})})
        click.echo(train_table(runs[-1]).as_text() + "\n")


@bench.command()
@click.option(
    "--config", "name", metavar="C", help=f"{options.CONFIG_HELP}  [default: ma_2048_20B, or ma_bench_cpu on a CPU]"
)
@options.overrides
@click.option(
    "--ranks", type=options.COUNT, help="The number of ranks.  [default: one per GPU, or on a CPU the fewest that work]"
)
@click.option("--steps", type=options.COUNT, default=10, help="The number of timed steps.")
@out_option
def overlap(name: str | None, overrides: tuple[str, ...], ranks: int | None, steps: int, out: Path) -> None:
    """Measure how long the backbone waits for the tables."""
    from pretrain.bench.overlap import bench_overlap, overlap_table
    from pretrain.common.ownership import Outputs
    from pretrain.config.load import load_config
    from pretrain.runtime.resources import local_gpus

    config = load_config(name or ("ma_2048_20B" if local_gpus() else "ma_bench_cpu"), overrides)
    outputs = Outputs(out, "overlap", ["overlap.json", "overlap-trace.json"])
    with tempfile.TemporaryDirectory() as scratch:
        result = bench_overlap(config, ranks, steps, Path(scratch, "overlap-trace.json"))
        traces = {trace.name: trace.read_bytes() for trace in Path(scratch).iterdir()}
    outputs.publish({"overlap.json": json_bytes(result)} | traces)
    click.echo(overlap_table(result).as_text())


@bench.command()
@click.option("--config", "name", default="ma_1024_mha_10B", metavar="C", help=options.CONFIG_HELP)
@options.overrides
@click.option("--batches", type=options.COUNTS, default="1,8", help="The batch sizes to try, separated by commas.")
@click.option(
    "--contexts", type=options.COUNTS, default="512,2048", help="The context lengths to try, separated by commas."
)
@click.option(
    "--rounds",
    type=options.COUNT,
    default=5,
    help="The number of rounds. Each round measures four decode steps of every model.",
)
@click.option("--line", "lines", multiple=True, help="Time only this line and its baseline. It can be repeated.")
@click.option("--prefills", type=click.IntRange(min=0), default=3, help="The number of timed prefills for each model.")
@click.option(
    "--dtype",
    type=click.Choice(["fp32", "bf16"]),
    help="The dtype of the weights.  [default: bf16 on a GPU, fp32 on a CPU]",
)
@out_option
def inference(
    name: str,
    overrides: tuple[str, ...],
    batches: list[int],
    contexts: list[int],
    rounds: int,
    lines: tuple[str, ...],
    prefills: int,
    dtype: str | None,
    out: Path,
) -> None:
    """Compare prefill, decode and memory with transformers' Llama, for each cache and each way to hold the tables."""
    from pretrain.bench.inference import bench_inference
    from pretrain.bench.inference_report import inference_plot, inference_table
    from pretrain.common.ownership import Outputs
    from pretrain.config.load import load_config
    from pretrain.report.figures import plot_names

    outputs = Outputs(out, "inference", ["inference.json", *plot_names("inference")])
    result = bench_inference(load_config(name, overrides), dtype, batches, contexts, rounds, prefills, lines)
    outputs.publish({"inference.json": json_bytes(result)} | inference_plot(result).files("inference"))
    click.echo("\n\n".join(inference_table(point).as_text() for point in result["points"]))
    kernel = "used its Triton kernel" if result["recall_kernel"] else "ran in plain torch"
    click.echo(f"The tokens are {result['text']}.")
    if any("Recall" in line for line in result["points"][0]["lines"]):
        click.echo(f"MA-Recall {kernel}.")
    if not result["is_plain_ma"]:
        click.echo(f"MA stands for the model of {name}, and Standard for that model without its tables.")


@bench.command()
@options.config
@options.overrides
@click.option("--nodes", type=options.COUNTS, default="1,2,4,8", help="The node counts to try, separated by commas.")
@click.option(
    "--steps", type=click.IntRange(min=2), default=30, help="The number of steps in each job. The second half is timed."
)
@options.site
@click.option(
    "--out",
    type=options.PATH,
    default="runs/scaling",
    metavar="DIR",
    help="The directory for the runs, relative to the site file's run_root.",
)
@click.option("--dry-run", is_flag=True, help="Print the job scripts without submitting them.")
def scaling(
    name: str, overrides: tuple[str, ...], nodes: list[int], steps: int, site: Path | None, out: Path, dry_run: bool
) -> None:
    """Measure scaling over nodes with short Slurm jobs. Run it again to see the results of the finished jobs."""
    from pretrain.bench.scaling import FROM_THE_START, collect, outstanding_jobs, scaling_runs, scaling_table
    from pretrain.cluster import checks, jobs
    from pretrain.cluster.site import load_site
    from pretrain.common.ownership import Outputs
    from pretrain.config.load import load_config

    cluster = load_site(site)
    runs = scaling_runs(load_config(name, overrides), cluster, out, nodes, steps)
    checks.check_training(runs[nodes[0]], name, cluster, nodes[0], FROM_THE_START, dry_run)
    for job in outstanding_jobs(runs, cluster):
        click.echo(job.script if dry_run else f"Submitted job {jobs.submit(job)} in {job.folder}")
    if not dry_run:
        result = collect(runs)
        Outputs(runs[nodes[0]].run_path.parent, "scaling").publish({"scaling.json": json_bytes(result)})
        click.echo(
            scaling_table(result).as_text() if result["points"] else "No job has finished yet. Run this again later."
        )


COMMANDS = [bench]
