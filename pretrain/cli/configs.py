"""presets and config."""

import json

import click

from pretrain.cli import options


@click.command()
def presets() -> None:
    """List the configs that come with pretrain."""
    from pretrain.config import load
    from pretrain.model.spec.counts import count_parameters
    from pretrain.report.table import Table

    rows = []
    for name, path in load.presets().items():
        config = load.read_config(path)
        model, count = config.model, count_parameters(config.model.architecture)
        sizes = (count.total, count.tables, config.train.tokens or config.total_tokens)
        shape = (model.attention, model.hidden_size, model.num_layers, config.optimizer.name)
        rows.append([name, *map(str, shape), *(f"{size / 1e6:,.1f}M" if size else "–" for size in sizes)])
    header = ["preset", "attention", "hidden size", "layers", "optimizer", "parameters", "in tables", "tokens"]
    click.echo(Table(header, rows).as_text())


@click.command("config")
@click.option("--config", "name", required=True, metavar="C", help=options.CONFIG_HELP)
@options.overrides
@click.option("--against", metavar="OTHER", help="Print only the keys that differ in this config, preset or run.")
def show_config(name: str, overrides: tuple[str, ...], against: str | None) -> None:
    """Print a config with all its defaults and parents filled in. It runs no plugin."""
    from pretrain.config.load import differing_keys, read_config
    from pretrain.report.table import Table

    config = read_config(name, overrides)
    if against is None:
        click.echo(json.dumps(config.model_dump(), indent=2, ensure_ascii=False))
    elif differing := differing_keys(config, read_config(against)):
        rows = [[key, *(json.dumps(value, ensure_ascii=False) for value in pair)] for key, pair in differing.items()]
        click.echo(Table(["key", name, against], rows).as_text())
    else:
        click.echo("The two configs are the same.")


COMMANDS = [presets, show_config]
