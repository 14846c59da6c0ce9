"""prepare and fetch."""

import re
from pathlib import Path
from typing import Any

import click

from pretrain.cli import options


def _part(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise click.BadParameter("it takes I/N with I from 1 to N, such as 1/8.")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@options.optional_config
@options.overrides
@click.option("--out", "path", metavar="DIR", help="The folder to write.")
@click.option("--tokenizer", metavar="T", help="A sentencepiece model, a tokenizer.json, a folder or a hub name.")
@click.option("--train-tokenizer", type=options.COUNT, metavar="VOCAB", help="Train one with this many pieces.")
@click.option("--subset", help="Of a hub data set, such as sample-10BT.")
@click.option("--revision", help="Of a hub data set.")
@click.option("--text-field", help="The column that holds the text.  [default: text]")
@click.option(
    "--split-text", type=click.Choice(["file", "paragraph", "line"]), help="A .txt file's documents.  [default: file]"
)
@click.option("--validation-fraction", type=float, help="The share of documents held out.  [default: 0.01]")
@click.option("--workers", type=options.COUNT, help="Encoding threads.  [default: all cores]")
@click.option("--part", callback=_part, metavar="I/N", help="Do one of N shares. A last run without it merges them.")
def prepare(
    sources: tuple[str, ...],
    name: str | None,
    overrides: tuple[str, ...],
    workers: int | None,
    part: tuple[int, int] | None,
    **flags: Any,
) -> None:
    """Turn documents into token shards.

    A SOURCE is a file, folder or glob of parquet, JSON Lines or text, or a hub data set. With --config, the config
    names the source, the tokenizer and the folder, and the other options replace what it says.
    """
    from pretrain.config.load import load_config, with_data_flags
    from pretrain.data.prepare.pipeline import prepare

    given = {key: value for key, value in flags.items() if value is not None} | (
        {"source": [*sources]} if sources else {}
    )
    if flags["tokenizer"] and flags["train_tokenizer"]:
        raise click.UsageError("Give --tokenizer or --train-tokenizer, not both.")
    if name is None and (
        overrides or not (sources and flags["path"] and (flags["tokenizer"] or flags["train_tokenizer"]))
    ):
        raise click.UsageError("Give --config, or else a SOURCE, --out, and --tokenizer or --train-tokenizer.")
    data = with_data_flags(load_config(name, overrides).data if name else None, given)
    manifest = prepare(data, workers=workers, part=part)
    if manifest is None:
        click.echo("This part is done. When all are, run the same command without --part to merge them.")
        return
    click.echo(f"{data.path}: a tokenizer of {manifest['tokenizer']['vocab_size']:,} pieces")
    for split in ("train", "validation"):
        click.echo(
            f"  {split:<10} {manifest[split]['documents']:>13,} documents {manifest[split]['tokens']:>16,} tokens"
        )
    click.echo(f"  {'skipped':<10} {manifest['skipped_empty']:>13,} empty or null texts")
    if data.validation_fraction and not manifest["validation"]["documents"]:
        click.echo(
            "Warning: no document was held out for validation. Raise --validation-fraction, or cut a text file into "
            "several documents with --split-text paragraph.",
            err=True,
        )


@click.command()
@options.config
@options.overrides
@click.option("--eval-data", type=options.PATH, default="data/eval", metavar="DIR", help="Where evaluation data goes.")
@click.option("--no-eval", is_flag=True, help="Leave out the evaluation data.")
def fetch(name: str, overrides: tuple[str, ...], eval_data: Path, no_eval: bool) -> None:
    """Download all that later commands need, on a node with internet."""
    from pretrain.config.load import load_config
    from pretrain.data import hub, tokenizer
    from pretrain.data.prepare import sources

    config = load_config(name, overrides)
    if config.data.tokenizer:
        tokenizer.tokenizer_files(config.data.tokenizer)
        click.echo(f"tokenizer: {config.data.tokenizer}")
    found = sources.resolve(config.data)
    click.echo(f"sources: {len(found.files)} files" + "".join(f", {n} at {c}" for n, c in found.commits.items()))
    if config.train.init_from:
        click.echo(f"initial weights: {hub.model_folder(config.train.init_from)}")
    if not no_eval:
        from pretrain.evaluation.fetch import fetch_evaluation_data

        fetch_evaluation_data(eval_data)
        click.echo(f"evaluation data: {eval_data}")


COMMANDS = [prepare, fetch]
