"""export, generate, loss, inspect, eval and niah."""

from pathlib import Path

import click

from pretrain.cli import options

DTYPES = click.Choice(["fp32", "bf16"])
dtype_option = click.option(
    "--dtype", type=DTYPES, help="The dtype to compute in.  [default: the model's on a GPU, fp32 on a CPU]"
)
tables_option = click.option(
    "--tables",
    type=click.Choice(["device", "host", "mapped"]),
    help="Keep the tables on the device, in host memory, or mapped from files.  [default: the export's, or device]",
)
cache_option = click.option(
    "--cache",
    type=click.Choice(["kv", "recall"]),
    help="The usual KV cache, or MA-Recall's keys and token IDs.  [default: the export's, or kv]",
)
text_field_option = click.option("--text-field", default="text", help="The field or column that holds the text.")
split_text_option = click.option(
    "--split-text",
    type=click.Choice(["file", "paragraph", "line"]),
    default="file",
    help="What counts as one document in a plain text file.",
)
context_option = click.option(
    "--context", type=options.COUNT, help="The tokens per forward pass.  [default: the model's context, up to 2048]"
)


@click.command()
@click.argument("source", metavar="RUN_OR_CHECKPOINT")
@options.out
@click.option("--dtype", type=DTYPES, help="The dtype of the exported weights.  [default: the training precision]")
@click.option("--unfolded", is_flag=True, help="Do not fold the norm into the tables. train.init_from needs this.")
@click.option("--table-bits", type=click.Choice([8, 4]), help="Quantise the folded tables to this many bits.")
@click.option("--tokenizer", metavar="TOKENIZER", help="The tokenizer to include, if the source has none.")
@click.option("--trim-vocabulary", is_flag=True, help="Leave out the IDs that the tokenizer lacks, as vLLM needs.")
@tables_option
@cache_option
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in the output directory.")
@options.trust_plugins
def export(
    source: str,
    out: Path,
    dtype: str | None,
    unfolded: bool,
    table_bits: int | None,
    tokenizer: str | None,
    trim_vocabulary: bool,
    tables: str | None,
    cache: str | None,
    overwrite: bool,
) -> None:
    """Export a model in Hugging Face format.

    The source is a run, one of its checkpoints, a model in the paper author's format, or an earlier export, which
    this brings up to date. --tables and --cache are stored, for whoever loads the export without choosing.
    """
    from pretrain.hf.export.writer import export

    export(
        source,
        out,
        dtype=dtype,
        fold=not unfolded,
        table_bits=table_bits,
        tokenizer=tokenizer,
        overwrite=overwrite,
        trim_vocabulary=trim_vocabulary,
        tables=tables,
        cache=cache,
    )
    click.echo(out)


@click.command()
@click.argument("model")
@click.option("--prompt", required=True, help="The text to continue.")
@click.option("--max-new-tokens", type=options.COUNT, default=64, help="The maximum number of tokens to generate.")
@tables_option
@cache_option
@click.option(
    "--temperature",
    type=options.Number(0, 100),
    default=0.0,
    help="The sampling temperature. 0 selects greedy decoding.",
)
@click.option(
    "--top-p",
    type=options.Number(0, 1, min_open=True),
    default=1.0,
    help="The probability mass to keep in nucleus sampling.",
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, help="The random seed for sampling.")
@dtype_option
@options.trust_plugins
def generate(
    model: str,
    prompt: str,
    max_new_tokens: int,
    tables: str | None,
    cache: str | None,
    temperature: float,
    top_p: float,
    seed: int,
    dtype: str | None,
) -> None:
    """Generate text from a prompt. MODEL is an export or a Hugging Face Hub name."""
    if not prompt:
        raise click.UsageError("The prompt is empty. Give the text to continue.")
    from pretrain.hf.generate import continuation
    from pretrain.hf.load import load_model

    loaded = load_model(model, tables=tables, recall=cache == "recall" if cache else None, dtype=dtype)
    click.echo(continuation(loaded, prompt, max_new_tokens, temperature=temperature, top_p=top_p, seed=seed))


@click.command()
@click.argument("model")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@options.out
@text_field_option
@split_text_option
@context_option
@click.option("--limit", type=options.COUNT, help="Score at most this many documents per source.")
@click.option("--batch-size", type=options.COUNT, default=4, help="The number of sequences per forward pass.")
@dtype_option
@options.trust_plugins
def loss(
    model: str,
    sources: tuple[str, ...],
    out: Path,
    text_field: str,
    split_text: str,
    context: int | None,
    limit: int | None,
    batch_size: int,
    dtype: str | None,
) -> None:
    """Measure a model's loss and bits per byte on your own text.

    MODEL is an export, a run directory, or any transformers model. A SOURCE is anything that `pretrain prepare` reads.
    """
    from pretrain.config.load import with_data_flags
    from pretrain.evaluation.text_loss import score_text
    from pretrain.report.results import loss_table

    flags = {"path": str(out), "source": list(sources), "text_field": text_field, "split_text": split_text}
    data = with_data_flags(None, flags)
    result = score_text(model, data, out, context=context, limit=limit, batch_size=batch_size, dtype=dtype)
    click.echo(loss_table(result).as_text())


@click.command()
@click.argument("model")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@options.out
@click.option("--baseline", metavar="MODEL", help="A model with the same tokenizer.  [default: MODEL without memory]")
@click.option("--tokens", type=options.COUNT, default=16_384, help="How many tokens to score, once for each layer.")
@text_field_option
@split_text_option
@context_option
@dtype_option
@options.trust_plugins
def inspect(
    model: str,
    sources: tuple[str, ...],
    out: Path,
    baseline: str | None,
    tokens: int,
    text_field: str,
    split_text: str,
    context: int | None,
    dtype: str | None,
) -> None:
    """Write a page that shows what a model's memory contributes on your own text.

    MODEL is an export or a run directory. A SOURCE is anything that `pretrain prepare` reads.
    """
    from pretrain.config.load import with_data_flags
    from pretrain.evaluation.inspection import inspect_memory

    flags = {"path": str(out), "source": list(sources), "text_field": text_field, "split_text": split_text}
    data = with_data_flags(None, flags)
    click.echo(inspect_memory(model, data, out, baseline=baseline, tokens=tokens, context=context, dtype=dtype))


@click.command("eval")
@click.argument("model")
@options.out
@click.option(
    "--tasks", type=options.NAMES, help="The lm-eval tasks to run, separated by commas.  [default: the paper's suite]"
)
@click.option(
    "--data", type=options.PATH, metavar="DIR", help="Read each task from DIR/<task>/<split>.jsonl instead of the Hub."
)
@click.option("--limit", type=options.COUNT, help="Score at most this many examples per task.")
@click.option("--shots", type=click.IntRange(0, 1000), help="Solved examples in each prompt.  [default: the task's]")
@click.option(
    "--length", type=options.COUNT, help="The most tokens in a pass.  [default: the model's context, up to 2048]"
)
@click.option("--gpus", type=options.COUNT, default=1, help="Share the examples between this many copies of the model.")
@click.option("--batch-size", type=options.COUNT, default=8, help="The number of sequences per forward pass.")
@dtype_option
@options.trust_plugins
def evaluate(
    model: str,
    out: Path,
    tasks: list[str] | None,
    data: Path | None,
    limit: int | None,
    shots: int | None,
    length: int | None,
    gpus: int,
    batch_size: int,
    dtype: str | None,
) -> None:
    """Evaluate a model with lm-eval. MODEL is an export, a Hugging Face Hub name or a run directory."""
    from pretrain.evaluation.harness import evaluate
    from pretrain.report.results import eval_table

    result = evaluate(
        model,
        out,
        tasks=tasks,
        data=data,
        limit=limit,
        batch_size=batch_size,
        dtype=dtype,
        shots=shots,
        length=length,
        gpus=gpus,
    )
    click.echo(eval_table(result).as_text())


@click.command()
@click.argument("model")
@options.out
@click.option(
    "--lengths",
    type=options.COUNTS,
    default="1024,2048,4096",
    help="The prompt lengths in tokens, separated by commas.",
)
@click.option(
    "--haystack",
    type=options.PATH,
    metavar="FILE",
    help="A local file or directory of text to hide the needles in.  [default: RULER's essays]",
)
@click.option("--samples", type=options.COUNT, default=500, help="The number of prompts per task and length.")
@click.option(
    "--fill",
    type=click.Choice(["stock", "exact"]),
    default="stock",
    help="stock builds prompts as RULER does, and they can be far shorter than their nominal length. exact fills the "
    "whole length.",
)
@click.option("--data", type=options.PATH, metavar="DIR", help="The evaluation data that `pretrain fetch` downloaded.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="The random seed for the needles.")
@click.option("--batch-size", type=options.COUNT, default=1, help="The number of prompts per forward pass.")
@dtype_option
@options.trust_plugins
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
    """Run RULER's needle-in-a-haystack tasks. MODEL is an export, a Hugging Face Hub name or a run directory."""
    from pretrain.evaluation.needles import Needles
    from pretrain.evaluation.niah import run_niah
    from pretrain.report.results import niah_table

    needles = Needles(tuple(sorted(lengths)), samples, fill, seed)
    result = run_niah(model, out, needles, haystack=haystack, data=data, batch_size=batch_size, dtype=dtype)
    click.echo(niah_table(result).as_text())


COMMANDS = [export, generate, loss, inspect, evaluate, niah]
