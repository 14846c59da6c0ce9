"""export, generate, eval and niah."""

from pathlib import Path

import click

from pretrain.cli import options

DTYPES = click.Choice(["fp32", "bf16"])
dtype_option = click.option("--dtype", type=DTYPES, help="[default: the model's on a GPU, fp32 on a CPU]")


@click.command()
@click.argument("source", metavar="RUN_OR_CHECKPOINT")
@options.out
@click.option("--dtype", type=DTYPES, help="[default: the precision of training]")
@click.option("--unfolded", is_flag=True, help="Keep the tables and their norm apart, as train.init_from needs.")
@click.option("--tokenizer", metavar="T", help="For a source that has none.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export.")
def export(source: str, out: Path, dtype: str | None, unfolded: bool, tokenizer: str | None, overwrite: bool) -> None:
    """Write a Hugging Face model folder.

    The source is a run, one of its checkpoints, an unfolded export, or a model in the paper author's layout.
    """
    from pretrain.export.writer import export

    export(source, out, dtype=dtype, fold=not unfolded, tokenizer=tokenizer, overwrite=overwrite)
    click.echo(out)


@click.command()
@click.argument("model")
@click.option("--prompt", required=True)
@click.option("--max-new-tokens", type=options.COUNT, default=64)
@click.option("--tables", type=click.Choice(["device", "host", "mapped"]), default="device", help="Where they lie.")
@click.option("--cache", type=click.Choice(["kv", "recall"]), default="kv", help="recall keeps no values.")
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.0, help="0 is greedy.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), default=1.0)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0)
@dtype_option
def generate(
    model: str,
    prompt: str,
    max_new_tokens: int,
    tables: str,
    cache: str,
    temperature: float,
    top_p: float,
    seed: int,
    dtype: str | None,
) -> None:
    """Print a model's continuation of a prompt. MODEL is an export or a hub name."""
    if not prompt:
        raise click.UsageError("The prompt is empty. Give the text to continue.")
    from pretrain.inference.generate import continuation
    from pretrain.inference.load import load_model

    loaded = load_model(model, tables=tables, recall=cache == "recall", dtype=dtype)
    click.echo(continuation(loaded, prompt, max_new_tokens, temperature=temperature, top_p=top_p, seed=seed))


@click.command("eval")
@click.argument("model")
@options.out
@click.option("--tasks", type=options.NAMES, help="Any of lm-eval's.  [default: the paper's suite]")
@click.option("--data", type=options.PATH, metavar="DIR", help="Read DIR/<task>/<split>.jsonl, and not the hub.")
@click.option("--limit", type=options.COUNT, help="Examples of each task.")
@click.option("--batch-size", type=options.COUNT, default=8)
@dtype_option
def evaluate(
    model: str,
    out: Path,
    tasks: list[str] | None,
    data: Path | None,
    limit: int | None,
    batch_size: int,
    dtype: str | None,
) -> None:
    """Score a model with lm-eval. MODEL is an export, a hub name or a run."""
    from pretrain.analysis.results import eval_table
    from pretrain.evaluation.harness import evaluate

    result = evaluate(model, out, tasks=tasks, data=data, limit=limit, batch_size=batch_size, dtype=dtype)
    click.echo(eval_table(result).as_text())


@click.command()
@click.argument("model")
@options.out
@click.option("--lengths", type=options.COUNTS, default="1024,2048,4096", help="In tokens.")
@click.option("--haystack", type=options.PATH, metavar="FILE", help="Text or JSON Lines.  [default: RULER's essays]")
@click.option("--samples", type=options.COUNT, default=500, help="For each task and length.")
@click.option(
    "--fill",
    type=click.Choice(["stock", "exact"]),
    default="stock",
    help="stock is RULER's, whose prompts can be far short of their length; exact fills them.",
)
@click.option("--data", type=options.PATH, metavar="DIR", help="The folder that `fetch` filled.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0)
@click.option("--batch-size", type=options.COUNT, default=1)
@dtype_option
def niah(
    model: str,
    out: Path,
    lengths: list[int],
    haystack: Path | None,
    samples: int,
    fill: str,
    data: Path | None,
    seed: int,
    batch_size: int,
    dtype: str | None,
) -> None:
    """Run RULER's needle-in-a-haystack tasks. MODEL is an export, a hub name or a run."""
    from pretrain.analysis.results import niah_table
    from pretrain.evaluation.needles import Needles
    from pretrain.evaluation.niah import run_niah

    needles = Needles(tuple(sorted(lengths)), samples, fill, seed)
    result = run_niah(model, out, needles, haystack=haystack, data=data, batch_size=batch_size, dtype=dtype)
    click.echo(niah_table(result).as_text())


COMMANDS = [export, generate, evaluate, niah]
