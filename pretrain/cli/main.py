"""The `pretrain` command. Each subcommand imports what it needs only when it runs."""

import sys
from collections.abc import Sequence

import click

import pretrain
from pretrain.cli import bench, configs, data, inspection, long_runs, models, study, training, tune
from pretrain.common.errors import UserError
from pretrain.common.progress import show_messages


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(pretrain.__version__, prog_name="pretrain")
def commands() -> None:
    """Pretrain Memory Attention language models. For a small end-to-end example, run `pretrain demo`."""


for module in (configs, data, training, inspection, long_runs, tune, models, study, bench):
    for command in module.COMMANDS:
        commands.add_command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    show_messages()
    try:
        commands(arguments, prog_name="pretrain")
    except UserError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        if error.strerror is None:
            raise
        click.echo(f"Error: {': '.join(map(str, filter(None, [error.filename, error.strerror])))}.", err=True)
        sys.exit(2)
