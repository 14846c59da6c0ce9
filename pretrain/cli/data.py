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
        raise click.BadParameter("Write it as I/N with I between 1 and N, such as 1/8.")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@options.optional_config
@options.overrides
@click.option("--out", "path", metavar="DIR", help="The directory for the prepared data.")
@click.option(
    "--tokenizer",
    metavar="TOKENIZER",
    help="A SentencePiece model, a tokenizer.json, a directory or a Hugging Face Hub name.",
)
@click.option(
    "--train-tokenizer", type=options.COUNT, metavar="VOCAB", help="Train a tokenizer with this vocabulary size."
)
@click.option("--subset", help="The subset of a Hub dataset, such as sample-10BT.")
@click.option("--revision", help="The commit, branch or tag of a Hub dataset.")
@click.option("--text-field", help="The column that holds the text.  [default: text, or else messages]")
@click.option(
    "--chat-template", metavar="FILE", help="For conversations.  [default: the tokenizer's, or else a plain one]"
)
@click.option(
    "--split-text",
    type=click.Choice(["file", "paragraph", "line"]),
    help="What counts as one document in a .txt file.  [default: file]",
)
@click.option(
    "--validation-fraction", type=float, help="The fraction of documents held out for validation.  [default: 0.01]"
)
@click.option("--all-files", is_flag=True, default=None, help="Also read held-out files, and packed copies of a file.")
@click.option("--workers", type=options.COUNT, help="The number of tokenizer threads.  [default: one per core]")
@click.option(
    "--part",
    callback=_part,
    metavar="I/N",
    help="Prepare only part I of N. Afterwards, run once without --part to merge the parts.",
)
def prepare(
    sources: tuple[str, ...],
    name: str | None,
    overrides: tuple[str, ...],
    workers: int | None,
    part: tuple[int, int] | None,
    **flags: Any,
) -> None:
    """Tokenize documents and write them as shards for training.

    A SOURCE is a file, directory or glob of Parquet, JSON, CSV or text files, a dataset that `save_to_disk` wrote, or
    one on the Hugging Face Hub. With --config, the source, tokenizer and output directory come from the config, and
    other options override it. In a finished directory, it checks every file and remakes those that are damaged.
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
        raise click.UsageError(
            "Give --config, or give a SOURCE, --out and a tokenizer (--tokenizer or --train-tokenizer)."
        )
    data = with_data_flags(load_config(name, overrides).data if name else None, given)
    manifest = prepare(data, workers=workers, part=part)
    if manifest is None:
        click.echo("This part is done. When all parts are done, run the same command without --part to merge them.")
        return
    click.echo(f"{data.path}: vocabulary size {manifest['tokenizer']['vocab_size']:,}")
    for split in ("train", "validation"):
        click.echo(
            f"  {split:<10} {manifest[split]['documents']:>13,} documents {manifest[split]['tokens']:>16,} tokens"
        )
    if (learnt := manifest["train"].get("learnt_tokens")) is not None:
        click.echo(f"  {learnt:,} of the training tokens are the assistant's, and only those are learnt")
    skipped = "empty or null texts" if learnt is None else "conversations with no answer"
    click.echo(f"  {'skipped':<10} {manifest['skipped_empty']:>13,} {skipped}")
    if data.validation_fraction and not manifest["validation"]["documents"]:
        click.echo(
            "Warning: no document was held out for validation. Raise --validation-fraction, or split a text file into "
            "several documents with --split-text paragraph.",
            err=True,
        )


@click.command()
@options.config
@options.overrides
@click.option(
    "--eval-data", type=options.PATH, default="data/eval", metavar="DIR", help="The directory for the evaluation data."
)
@click.option("--no-eval", is_flag=True, help="Do not download the evaluation data.")
@click.option("--few-shot", is_flag=True, help="Also download the examples that `eval --shots` puts in prompts.")
def fetch(name: str, overrides: tuple[str, ...], eval_data: Path, no_eval: bool, few_shot: bool) -> None:
    """Download a config's dataset and tokenizer, and the evaluation data. Run this on a node with internet access."""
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
        from pretrain.report.results import PAPER_SUITE

        fetch_evaluation_data(eval_data, list(dict.fromkeys([*PAPER_SUITE, *config.validation.tasks])), few_shot)
        click.echo(f"evaluation data: {eval_data}")


COMMANDS = [prepare, fetch]
